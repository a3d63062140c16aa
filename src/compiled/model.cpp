#include "compiled/model.h"

#include <sys/mman.h>

#include <set>

#include "compiled/arguments.h"
#include "cpu/link.h"
#include "cpu/steps/grouping.h"
#include "cpu/steps/inspect.h"
#include "runtime/topology.h"

namespace tarry::compiled {
namespace {

runtime::BufferRef frozen(const std::byte* data, size_t bytes) {
  return std::make_shared<runtime::BorrowedBuffer>(data, bytes,
                                                   std::make_shared<runtime::PackedWeights>(true));
}

int thread_count(int wanted) {
  if (wanted < 0 || wanted > Model::kMaxThreads)
    throw Error(Error::Argument, "it cannot have ", wanted, " threads: give 0 to ",
                Model::kMaxThreads);
  return wanted > 0 ? wanted : runtime::Topology::of_this_process().cores();
}

std::vector<BlobId> blobs_of(const Build& build) {
  std::set<BlobId> blobs(build.arrays.begin(), build.arrays.end());
  blobs.insert(build.code);
  for (const StoredWeights& weights : build.weights) {
    for (const PackedCopy& copy : weights.copies) blobs.insert(copy.blob);
  }
  for (const Variant& variant : build.variants) {
    if (variant.refusal.empty()) blobs.insert(variant.plan);
  }
  blobs.erase(kNoBlob);
  return {blobs.begin(), blobs.end()};
}

const Build& verified_best_build(const File& file, const cpu::Threads& threads) {
  const std::vector<Build>& builds = file.manifest.builds;
  for (const cpu::NamedTarget& target : cpu::all_targets()) {
    const auto build = std::ranges::find(builds, target.name, &Build::target);
    if (build == builds.end() || !target.runs_here()) continue;
    file.verify(blobs_of(*build), threads);
    return *build;
  }
  std::vector<std::string> names;
  for (const Build& build : builds) names.push_back(build.target);
  throw Error(Error::Processor, "it was compiled for ", join(names, " and "),
              ", which this processor cannot run. Compile it with --target ",
              cpu::native_target().name);
}

std::vector<size_t> moved_bytes(const Plan& plan) {
  std::vector<size_t> bytes;
  for (const Plan::Update& update : plan.updates) {
    const cpu::Allocation& home = plan.allocations[plan.results[update.result]];
    const bool moves = home.kind == cpu::Allocation::Input && plan.inputs[home.input].is_argument &&
                       plan.inputs[home.input] != update.target;
    bytes.push_back(moves ? home.bytes : 0);
  }
  return bytes;
}

}  // namespace

Model::Model(const std::string& path, int threads)
    : threads_(thread_count(threads)),
      file_(path),
      build_(verified_best_build(file_, threads_)),
      formulas_(manifest().formulas),
      code_(build_, file_.blob(build_.code)) {
  const auto mapped = [&](BlobId blob) {
    return frozen(file_.blob(blob).data(), file_.blob(blob).size());
  };
  for (size_t i = 0; i < build_.arrays.size(); ++i) {
    const Array& array = manifest().arrays[i];
    // An array that is unused, or only stored packed, has no memory.
    const std::byte* const zeros =
        array.is_zeros ? zeros_.emplace_back(map_pages(array.bytes, PROT_READ)).get() : nullptr;
    arrays_.push_back(build_.arrays[i] != kNoBlob ? mapped(build_.arrays[i])
                                                  : frozen(zeros, array.bytes));
  }
  for (const StoredWeights& weights : build_.weights) {
    std::vector<cpu::StoredCopy>& copies = stored_weights_.emplace_back();
    for (const PackedCopy& copy : weights.copies) copies.push_back({copy.key, mapped(copy.blob)});
  }
}

size_t Model::variant_for(std::span<const int64_t> sizes) const {
  const std::vector<Value> values = formulas_.at(sizes);
  const auto holds = [&](const Bound& bound) {
    const std::optional<int64_t> value = integer_of(values[bound.formula]);
    return value && *value >= bound.least && *value <= bound.most;
  };
  const auto found = std::ranges::find_if(build_.variants, [&](const Variant& variant) {
    return std::ranges::all_of(variant.bounds, holds);
  });
  if (found == build_.variants.end() || !found->refusal.empty()) {
    throw Error(Error::Argument, "The model has no program for these sizes",
                found == build_.variants.end() ? "" : ": " + found->refusal);
  }
  return found - build_.variants.begin();
}

Plan Model::plan_of(size_t number, std::span<const int64_t> sizes) const {
  const Variant& variant = build_.variants[number];
  const std::span<const std::byte> blob = file_.blob(variant.plan);
  std::vector<int64_t> words(blob.size() / sizeof(int64_t));
  std::copy_n(blob.data(), words.size() * sizeof(int64_t),
              reinterpret_cast<std::byte*>(words.data()));
  Plan plan = decode_plan(std::move(words), variant, sizes);
  complete_launchers(plan, code_.target(), threads_);
  for (cpu::HostCall* const call : actions_of<cpu::HostCall>(plan))
    call->op = custom_ops.bind(*std::ranges::find(plan.calls, call->origin, &CustomCall::origin));

  const std::vector<cpu::RoutineCall*> calls = actions_of<cpu::RoutineCall>(plan);
  expect(
      calls.size() == variant.weights.size() && plan.list.kernels.size() == variant.kernels.size(),
      "a plan does not suit its variant");
  for (size_t i = 0; i < calls.size(); ++i) {
    if (variant.weights[i] < 0 || !calls[i]->weights) continue;
    calls[i]->weights->stored = stored_weights_[variant.weights[i]];
    calls[i]->weights->is_only_stored = build_.weights[variant.weights[i]].serve_every_size;
  }
  return plan;
}

void Model::check_memory_sizes(const Plan& plan, std::span<const TensorView> arguments) const {
  const auto expect_size = [&](const Source& source, const cpu::Allocation& allocation) {
    source.is_argument ? expect_index(source.index, arguments, "an input")
                       : expect_index(source.index, arrays_, "an array");
    const int64_t bytes = source.is_argument ? arguments[source.index].type.bytes()
                                             : manifest().arrays[source.index].bytes;
    expect(std::cmp_equal(bytes, allocation.bytes), "an input and its memory differ in size");
  };
  for (const cpu::Allocation& allocation : plan.allocations) {
    if (allocation.kind == cpu::Allocation::Input)
      expect_size(plan.inputs[allocation.input], allocation);
  }
  for (const Plan::Update& update : plan.updates)
    expect_size(update.target, plan.allocations[plan.results[update.result]]);
  const auto suits = [](const Plan::Output& output, const Result& result) {
    return output.type.dtype == result.dtype && output.type.shape.size() == result.shape.size();
  };
  expect(std::ranges::equal(plan.outputs, manifest().results, suits), "a plan has other outputs");
}

cpu::Linked Model::link(Plan& plan, const Variant& variant) const {
  cpu::Linked code;
  for (const KernelEntry& kernel : variant.kernels)
    code.kernels.push_back(code_.kernel_at(kernel.offset));
  for (cpu::Launcher* const nest : actions_of<cpu::Launcher>(plan)) {
    const cpu::Kernel& kernel = plan.list.kernels[nest->kernel];
    if (!kernel.has_scratch || fits_scratch(kernel, nest->launch.extents)) continue;
    const int64_t offset = variant.kernels[nest->kernel].without_scratch;
    expect(offset >= 0, "it lacks a kernel for long rows");
    nest->kernel = static_cast<int>(code.kernels.size());
    code.kernels.push_back(code_.kernel_at(offset));
  }
  code.routines = prepare_routines(plan.list.routines, false, threads_, nullptr, code_);
  return code;
}

std::shared_ptr<const Model::Prepared> Model::prepare(std::span<const TensorView> arguments) const {
  std::vector<int64_t> dimensions = dynamic_dimensions(manifest(), arguments);
  const std::scoped_lock lock(mutex_);
  if (const auto* const known = programs_.find(dimensions)) return *known;

  const std::vector<int64_t> sizes = solve_for_sizes(manifest(), formulas_, dimensions);
  const size_t number = variant_for(sizes);
  Plan plan = plan_of(number, sizes);
  check_memory_sizes(plan, arguments);
  const size_t arena_bytes = pack_arena(plan.allocations, plan.list.steps.size());
  cpu::Linked code = link(plan, build_.variants[number]);
  form_wavefronts(plan.list.steps, plan.allocations, threads_);
  verify(plan.list, plan.allocations);
  std::vector<size_t> moved = moved_bytes(plan);
  auto program =
      std::make_unique<const cpu::Program>(std::move(plan.allocations), arena_bytes, plan.results,
                                           std::move(plan.list.steps), std::move(code), threads_);
  plan.list = {};
  return programs_.insert(
      std::move(dimensions),
      std::make_shared<Prepared>(std::move(plan), std::move(program), std::move(moved)));
}

}  // namespace tarry::compiled
