#include "cpu/bind.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpu/link.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// A matrix that this many matmuls of one program share is packed once for them all. The first few
// still pack their own (see PackedWeights), so fewer would gain little.
constexpr size_t kManyMatmuls = 6;

class Binder {
 public:
  Binder(Schedule& schedule, std::span<const runtime::RuntimeScalar> sample, const Threads& threads)
      : schedule_(schedule),
        graph_(schedule.graph),
        plan_(schedule.plan),
        sample_(sample),
        threads_(threads) {
    for (const ScheduledStep& step : schedule.steps) {
      if (is_matmul(graph_.nodes[step.node])) matmuls_[operand_of(step, 1)].push_back(step.node);
    }
  }

  StepList run() && {
    list_.kernels = std::move(schedule_.kernels);
    int nests = 0;
    for (const ScheduledStep& step : schedule_.steps) {
      const size_t position = list_.steps.size();
      std::vector<Action>& actions = list_.steps.emplace_back(describe(graph_, step)).actions;
      step.nest ? bind_nest(graph_.nodes[step.node], position, nests++, actions)
                : bind_call(step, plan_.is_undoable[position], actions);
    }
    for (AllocationId id = 0; id < std::ssize(plan_.allocations); ++id) {
      if (const int s = plan_.allocations[id].donated_at; s >= 0)
        list_.steps[s].donated.push_back(id);
    }
    return std::move(list_);
  }

 private:
  AllocationId allocation(ValueId value) const { return plan_.allocation_of[value]; }
  ValueId operand_of(const ScheduledStep& step, size_t i) const {
    return graph_.strip_aliases(step.operands[i].value);
  }

  void bind_nest(const Node& root, size_t position, int kernel, std::vector<Action>& actions) {
    const AllocationId staging = plan_.staging[position];
    if (root.prim != Prim::Write) {
      actions.emplace_back(launcher_for(kernel, staging));
      return;
    }
    const ir::Type& type = graph_.type(root.result);
    const AllocationId old = allocation(root.operands[0]);
    const AllocationId result = allocation(root.result);
    const ShiftedRegion region{graph_.region(root), graph_.scalar_of(Graph::shift(root)),
                               size_of(type.dtype)};
    if (result != old) actions.emplace_back(CopyUnwritten{old, result, type.bytes(), region});
    if (plan_.is_undoable[position]) actions.emplace_back(SaveRegion{result, region});
    actions.emplace_back(launcher_for(kernel, staging));
    if (staging >= 0) actions.emplace_back(Paste{staging, result, region});
  }

  Launcher launcher_for(int kernel, AllocationId staging) {
    Launch& launch = schedule_.launches[kernel];
    std::vector<Address> addresses;
    for (const Launch::Pointer& p : launch.pointers) {
      addresses.push_back({p.value == ir::kNoValue ? staging : allocation(p.value),
                           launch.arguments[p.argument], p.shift_scalar, p.element_bytes});
    }
    // Whether a nest is specialised depends on its size, and sizes that vary must not compile.
    std::optional<Specialisation> special;
    if (graph_.sizes == ir::Sizes::Fixed && !sample_.empty())
      special = Specialisation::find(list_.kernels[kernel], launch, sample_);
    Launcher launcher(threads_, kernel, list_.kernels[kernel], std::move(launch),
                      std::move(addresses));
    if (special) {
      launcher.specialised = static_cast<int>(list_.kernels.size());
      launcher.guards = std::move(special->guards);
      list_.kernels.push_back(std::move(special->kernel));
    }
    return launcher;
  }

  // For a step that has no nest: a routine, a host call or a check.
  void bind_call(const ScheduledStep& step, bool is_undoable, std::vector<Action>& actions) {
    const Node& node = graph_.nodes[step.node];
    CallBuffers buffers{.results_are_dynamic =
                            node.prim == Prim::HostCall || allocates_results(node.prim)};
    for (const StridedOperand& operand : step.operands) {
      const int size = size_of(graph_.type(operand.value).dtype);
      buffers.operands.push_back({allocation(operand.value), operand.region.offset * size,
                                  graph_.scalar_of(operand.shift), size});
    }
    for (int i = 0; i < node.result_count; ++i) {
      const AllocationId result = allocation(node.result + i);
      const int tied = Graph::tied_operand(node, i);
      if (result >= 0 && (tied < 0 || node.prim != Prim::HostCall))
        buffers.results.push_back(result);
      if (tied < 0) continue;
      // The call updates this operand in place, so the operand moves to the result's memory.
      const Allocation& home = plan_.allocations[result];
      const AllocationId old = std::exchange(buffers.operands[tied].allocation, result);
      if (old != result) actions.emplace_back(Copy{old, result, static_cast<int64_t>(home.bytes)});
      if (node.prim != Prim::HostCall) continue;
      buffers.updated.push_back(result);
      if (is_undoable && home.is_updated_early)
        actions.emplace_back(SaveOperand{result, node.callee, tied, node.attrs[0] + tied});
    }
    switch (node.prim) {
      case Prim::Undefined: actions.emplace_back(Undefined{buffers.results[0]}); break;
      case Prim::Check: actions.emplace_back(Check{buffers.operands[0], node.origin}); break;
      case Prim::HostCall:
        actions.emplace_back(HostCall{std::move(buffers),
                                      std::static_pointer_cast<const runtime::HostOp>(node.callee),
                                      node.origin, node.attrs[0],
                                      node.can_fail() ? 0 : library_scratch_bytes(spec_of(step))});
        break;
      default: actions.emplace_back(routine_call(step, std::move(buffers), is_undoable));
    }
  }

  RoutineCall routine_call(const ScheduledStep& step, CallBuffers buffers, bool is_undoable) {
    const Node& node = graph_.nodes[step.node];
    RoutineCall call{std::move(buffers), routine_for(step), is_undoable};
    if (weight_count(node) == 0) return call;
    WeightSources& sources = call.weights.emplace(graph_, plan_, step, call.buffers.operands);
    // Many matmuls share a matrix in a recurrent layer. Those that share integers need not share
    // their scales.
    if (!is_matmul(node) || step.operands[1].shift != ir::kNoValue || sources.operands.size() > 1)
      return call;
    if (const std::vector<int>& users = matmuls_.at(operand_of(step, 1));
        users.size() >= kManyMatmuls) {
      sources.shared = operand_of(step, 1);
      sources.is_last_use = users.back() == step.node;
    }
    return call;
  }

  RoutineSpec spec_of(const ScheduledStep& step) const {
    const Node& node = graph_.nodes[step.node];
    return {node, operand_types(graph_, step), graph_.result_types(node)};
  }

  // Sharing a routine among layers saves preparing it, and keeps it in the cache while the weights
  // stream through.
  int routine_for(const ScheduledStep& step) {
    RoutineSpec spec = spec_of(step);
    std::vector<int64_t> key{static_cast<int64_t>(spec.node.prim)};
    const auto add = [&](ir::DType dtype, const ir::Dims& numbers) {
      key.insert(key.end(), {static_cast<int64_t>(dtype), std::ssize(numbers)});
      key.insert(key.end(), numbers.begin(), numbers.end());
    };
    add(ir::DType::Token, spec.node.attrs);
    for (const ArrayType& operand : spec.operands) {
      add(operand.dtype, operand.shape);
      add(ir::DType::Token, operand.strides);
    }
    for (const ir::Type& type : spec.results) add(type.dtype, type.shape);
    const auto [entry, is_new] = routines_.try_emplace(std::move(key), std::ssize(list_.routines));
    if (is_new) list_.routines.push_back(std::move(spec));
    return entry->second;
  }

  Schedule& schedule_;
  const Graph& graph_;
  const MemoryPlan& plan_;
  std::span<const runtime::RuntimeScalar> sample_;
  const Threads& threads_;
  std::map<ValueId, std::vector<int>> matmuls_;  // by right-hand matrix: the nodes that use it
  std::map<std::vector<int64_t>, int> routines_;
  StepList list_;
};

}  // namespace

StepList bind(Schedule& schedule, std::span<const runtime::RuntimeScalar> sample,
              const Threads& threads) {
  return Binder(schedule, sample, threads).run();
}

}  // namespace tarry::cpu
