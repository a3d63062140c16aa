#include "aot/planning.h"

#include <set>

#include "cpu/bind.h"
#include "cpu/link.h"
#include "cpu/passes/passes.h"
#include "cpu/step_passes.h"
#include "trace/tape/lower.h"

namespace tarry::aot {
namespace {

using compiled::CustomCall;
using compiled::Plan;

class PlanMaker {
 public:
  PlanMaker(const RecordedModel& recorded, trace::Frontend& frontend, Arrays& arrays)
      : recorded_(recorded), tape_(*recorded.tape), frontend_(frontend), arrays_(arrays) {}

  Plan run(const cpu::Target& target, const cpu::Threads& threads) && {
    ir::Graph graph = lower_for_compiled_model(tape_, result_slots());
    std::vector<bool> donatable;
    for (ir::Node& node : graph.nodes) {
      if (node.prim == ir::Prim::HostCall) add_call(node.origin);
      if (node.prim == ir::Prim::Check)
        plan_.checked_ops.push_back({node.origin, describe(node.origin)});
      if (node.prim != ir::Prim::Input) continue;
      const auto slot = static_cast<size_t>(std::exchange(node.attrs[0], std::ssize(plan_.inputs)));
      donatable.push_back(slot < recorded_.sources.size() && tape_.slots()[slot].written);
      plan_.inputs.push_back(source_of(slot));
    }
    cpu::Schedule schedule(cpu::avoid_the_library(std::move(graph)), donatable, target, nullptr);
    plan_.list = cpu::bind(schedule, {}, threads);
    fuse_steps(plan_.list, schedule);
    for (const cpu::RoutineSpec& spec : plan_.list.routines) {
      if (!has_own_routine(spec)) refused_.insert(spec.node.origin);
    }
    refuse_if_any();
    plan_.results = schedule.outputs();
    plan_.allocations = std::move(schedule.plan.allocations);
    plan_.draws = recorded_.draws;
    merge_equal_kernels();
    return std::move(plan_);
  }

 private:
  std::string place_of(int origin) const {
    return frontend_.describe(tape_.entries().at(origin).site);
  }
  std::string describe(int origin) const {
    return concat(tape_.entries().at(origin).signature->name(), " at ", place_of(origin));
  }

  // Names each op once, at its first line.
  void refuse_if_any() const {
    std::set<std::string> names;
    std::vector<std::string> ops;
    for (const int origin : refused_) {
      if (names.insert(tape_.entries().at(origin).signature->name()).second)
        ops.push_back(describe(origin));
    }
    if (!ops.empty()) throw Refusal(join(ops, " and ") + " would need ATen's kernels", false);
  }

  std::vector<int> result_slots() {
    std::vector<int> slots;
    const auto add = [&](int slot) {
      slots.push_back(slot);
      return static_cast<int>(slots.size()) - 1;
    };
    for (const RecordedModel::Output& output : recorded_.outputs)
      plan_.outputs.push_back({output.type, output.type.numel() > 0 ? add(output.slot) : -1});
    for (int s = 0; s < std::ssize(recorded_.sources); ++s) {
      if (tape_.slots()[s].written && tape_.slots()[s].bytes > 0)
        plan_.updates.push_back({recorded_.sources[s], add(s)});
    }
    return slots;
  }

  compiled::Source source_of(size_t slot) {
    if (slot < recorded_.sources.size()) return recorded_.sources[slot];
    return {false,
            arrays_.add_constant(runtime::on_host(tape_.slots()[slot].storage->future->buffer))};
  }

  void add_call(int origin) {
    const trace::Entry& entry = tape_.entries().at(origin);
    const trace::Signature& signature = *entry.signature;
    std::optional<std::vector<runtime::NamedArgument>> arguments = signature.named_arguments();
    if (!arguments) {
      refused_.insert(origin);
      return;
    }
    const auto tensor = [&](const trace::TensorType& type, int64_t offset, bool is_written) {
      if (!type.dtype || type.layout.shape.size() > compiled::kMaxRank) {
        throw Refusal(concat(describe(origin), " has a tensor of dtype ", type.dtype_name, " and ",
                             type.layout.shape.size(), " dimensions, which the C API cannot pass"),
                      false);
      }
      return CustomCall::Tensor{
          *type.dtype, {type.layout.shape, type.layout.strides, offset}, is_written};
    };
    CustomCall& call = plan_.calls.emplace_back(
        CustomCall{origin, signature.name(), place_of(origin), *std::move(arguments)});
    const runtime::RuntimeScalar* offset =
        tape_.runtime_scalars().data() + entry.first_runtime_scalar;
    for (const trace::Operand& operand : signature.operands)
      call.operands.push_back(tensor(operand.type, *offset++, operand.written));
    for (const trace::TensorType& result : signature.results)
      call.results.push_back(tensor(result, 0, false));
  }

  void merge_equal_kernels() {
    const std::vector<cpu::Kernel> all = std::exchange(plan_.list.kernels, {});
    std::map<std::vector<int64_t>, int> numbers;
    for (cpu::Launcher* const nest : compiled::actions_of<cpu::Launcher>(plan_)) {
      const auto [entry, is_new] = numbers.try_emplace(all[nest->kernel].key(), numbers.size());
      if (is_new) plan_.list.kernels.push_back(all[nest->kernel]);
      nest->kernel = entry->second;
    }
  }

  const RecordedModel& recorded_;
  const trace::Tape& tape_;
  trace::Frontend& frontend_;
  Arrays& arrays_;
  Plan plan_;
  std::set<int> refused_;  // origins
};

}  // namespace

int Arrays::add_constant(const runtime::BufferRef& buffer) {
  const auto [entry, is_new] = constants_.try_emplace(
      std::string(reinterpret_cast<const char*>(buffer->data()), buffer->size()), all_.size());
  if (is_new) all_.push_back(std::as_bytes(std::span(entry->first)));
  return entry->second;
}

Plan make_plan(const RecordedModel& recorded, const cpu::Target& target,
               const cpu::Threads& threads, trace::Frontend& frontend, Arrays& arrays) {
  return PlanMaker(recorded, frontend, arrays).run(target, threads);
}

}  // namespace tarry::aot
