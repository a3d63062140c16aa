#include "aot/weight_packer.h"

#include <sys/mman.h>

#include <set>

#include "cpu/codegen/emit.h"
#include "cpu/link.h"
#include "cpu/steps/inspect.h"
#include "ir/library.h"

namespace tarry::aot {
namespace {

using compiled::Plan;
using cpu::Allocation;
using cpu::AllocationId;

// A convolution pads its image before it asks for its weights, which a larger one is not worth.
constexpr size_t kLargestImageBytes = size_t{1} << 30;

class WeightsToStore final : public cpu::Weights {
 public:
  WeightsToStore(compiled::StoredWeights& stored, FileWriter& file, std::function<void()> prepare)
      : stored_(stored), file_(file), prepare_(std::move(prepare)) {}

  bool may_be_kept() const override { return true; }
  bool is_free_to_keep() const override { return true; }
  bool must_be_packed() const override { return true; }
  bool is_only_being_packed() const override { return true; }
  void load() override {
    if (prepare_) std::exchange(prepare_, {})();
  }
  runtime::BufferRef find(const Packing& packing) override {
    load();
    runtime::BufferRef copy = packing.pack();
    std::vector<int64_t> key(packing.key.begin(), packing.key.end());
    if (std::ranges::count(stored_.copies, key, &compiled::PackedCopy::key) == 0)
      stored_.copies.push_back({std::move(key), file_.add({copy->data(), copy->size()})});
    return copy;
  }

 private:
  compiled::StoredWeights& stored_;
  FileWriter& file_;
  std::function<void()> prepare_;
};

// Whether the call's own preparation is all that lies between the arrays and its weights.
bool is_self_contained(const Plan& plan, const cpu::RoutineCall& call) {
  std::set<AllocationId> written;
  const auto is_there = [&](AllocationId id) {
    const Allocation& x = plan.allocations[id];
    return x.kind == Allocation::Input ? !x.is_written_input() : written.contains(id);
  };
  for (const cpu::Action& action : call.preparation) {
    const cpu::Accesses accesses = accesses_of(action);
    if (!std::ranges::all_of(accesses.reads, is_there)) return false;
    written.insert(accesses.writes.begin(), accesses.writes.end());
  }
  return std::ranges::all_of(call.weights->operands,
                             [&](const auto& x) { return is_there(x.address.allocation); });
}

}  // namespace

std::optional<WeightsKey> key_of_weights(const Plan& plan, const cpu::RoutineCall& call) {
  if (!call.weights || call.weights->inputs.empty() || !call.weights->runtime_scalars.empty() ||
      !is_self_contained(plan, call)) {
    return {};
  }
  const cpu::RoutineSpec& spec = plan.list.routines[call.routine];
  if (spec.node.prim == ir::Prim::Convolution) {
    const auto w = ir::WindowAttrs::unpack(spec.node.attrs);
    if (w.groups > 1 || w.transposed) return {};
  }
  // Such a grouped matmul divides K, and packs nothing.
  if (spec.operands[0].shape.size() < static_cast<size_t>(spec.results[0].rank())) return {};

  WeightsKey key = call.weights->signature;
  const auto add = [&](const ir::Dims& numbers) {
    key.insert(key.end(), numbers.begin(), numbers.end());
    key.push_back(std::ssize(numbers));
  };
  for (const int input : call.weights->inputs) {
    if (plan.inputs[input].is_argument) return {};
    key.push_back(plan.inputs[input].index);
  }
  add(spec.node.attrs);
  add({static_cast<int64_t>(spec.node.prim), static_cast<int64_t>(spec.operands[0].dtype)});
  for (size_t i = 0; i < call.weights->operands.size(); ++i) {
    cpu::ArrayType weights = spec.operands[1 + i];
    // A matrix that a whole batch shares is packed once.
    if (spec.node.prim != ir::Prim::Convolution && weights.shape.size() == 3 &&
        weights.strides[0] == 0)
      weights.shape[0] = 1;
    add({static_cast<int64_t>(weights.dtype), call.weights->operands[i].address.bytes});
    add(weights.shape);
    add(weights.strides);
  }
  return key;
}

WeightPacker::WeightPacker(const cpu::Target& target, cpu::Jit& host, runtime::DiskCache& disk,
                           const cpu::Threads& threads, const Arrays& arrays, FileWriter& file)
    : target_(target),
      portable_{.vector_bytes = target.vector_bytes,
                .vector_registers = target.vector_registers,
                .is_x86 = host.target().is_x86},
      host_(host),
      objects_(host, disk),
      threads_(threads),
      arrays_(arrays),
      file_(file) {}

cpu::RoutineEmitter WeightPacker::emitter_for(ir::DType dtype, bool serves_packing) {
  return {dtype, serves_packing ? portable_ : target_, serves_packing};
}

cpu::Module WeightPacker::link(const cpu::RoutineEmitter& emitter, uint64_t) {
  const std::vector<std::string>& names = emitter.names();
  if (!emitter.writes_code) return {std::vector<void*>(names.size())};
  return host_.load({objects_.object_of(emitter.module(), std::ssize(names))}, names);
}

cpu::Code WeightPacker::load(const cpu::Kernel& kernel) {
  cpu::Code& code = kernels_[kernel.key()];
  if (code.function != nullptr) return code;
  cpu::Writer writer;
  emit_kernel(writer, kernel, "kernel", portable_);
  const cpu::Module module = host_.load({objects_.object_of(writer.module(), 1)}, {"kernel"});
  return code = {reinterpret_cast<cpu::KernelFunction>(module.functions[0]), module.code};
}

void WeightPacker::pack(const Plan& plan, const cpu::RoutineCall& call,
                        compiled::StoredWeights& stored) {
  const cpu::RoutineSpec& spec = plan.list.routines[call.routine];
  const bool is_convolution = spec.node.prim == ir::Prim::Convolution;
  if (is_convolution &&
      plan.allocations[call.buffers.operands[0].allocation].bytes > kLargestImageBytes)
    return;

  cpu::Linked code{std::vector<cpu::Code>(plan.list.kernels.size())};
  const runtime::Arguments none;
  cpu::Run run{code, threads_, plan.allocations,
               none, {},       std::vector<std::byte*>(plan.allocations.size())};
  std::vector<std::shared_ptr<std::byte>> zeros;
  const auto provide = [&](AllocationId id) {
    const Allocation& x = plan.allocations[id];
    if (run.addresses[id] != nullptr) return;
    run.addresses[id] =
        x.kind == Allocation::Input && !plan.inputs[x.input].is_argument
            ? const_cast<std::byte*>(arrays_.all()[plan.inputs[x.input].index].data())
            : zeros.emplace_back(compiled::map_pages(x.bytes, PROT_READ | PROT_WRITE)).get();
  };
  for (const cpu::Action& action : call.preparation) {
    const cpu::Accesses accesses = accesses_of(action);
    std::ranges::for_each(accesses.reads, provide);
    std::ranges::for_each(accesses.writes, provide);
    if (const auto* const nest = std::get_if<cpu::Launcher>(&action))
      code.kernels[nest->kernel] = load(plan.list.kernels[nest->kernel]);
  }
  std::vector<std::byte*> operands(call.buffers.operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!is_convolution && (i == 0 || i > call.weights->operands.size())) continue;
    provide(call.buffers.operands[i].allocation);
    operands[i] = call.buffers.operands[i].in(run);
  }
  if (is_convolution) provide(call.buffers.results[0]);
  const std::array results{run.addresses[call.buffers.results[0]]};

  WeightsToStore weights(stored, file_, [&] {
    for (const cpu::Action& action : call.preparation) action.run(run);
  });
  prepare_routines({&spec, 1}, false, threads_, nullptr, *this)[0].run(
      {operands, results, {}, &weights});
  // A wider window has several packed forms, and which one a run asks for depends on the image.
  const ir::Dims& shape = spec.operands[1].shape;
  stored.serve_every_size =
      !stored.copies.empty() && (!is_convolution || ir::product(shape) == shape[0] * shape[1]);
}

}  // namespace tarry::aot
