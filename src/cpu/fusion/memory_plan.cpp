#include "cpu/fusion/memory_plan.h"

#include <algorithm>

#include "cpu/fusion/matmul_steps.h"
#include "cpu/support/host.h"
#include "ir/choices.h"
#include "runtime/free_list.h"
#include "runtime/pool.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

class Planner {
 public:
  Planner(const Graph& graph, const std::vector<ScheduledStep>& steps,
          const std::vector<bool>& donatable)
      : graph_(graph),
        steps_(steps),
        donatable_(donatable),
        root_(graph.values.size()),
        last_read_(graph.values.size(), -1),
        former_home_(graph.values.size(), -1) {
    plan_.allocation_of.assign(graph.values.size(), -1);
    plan_.staging.assign(steps.size(), -1);
    plan_.is_undoable.resize(steps.size());
    for (ValueId v = 0; v < std::ssize(graph.values); ++v) root_[v] = graph.strip_aliases(v);
    for (int s = 0; s < end(); ++s) find_reads(s);
    for (ValueId output : graph.outputs) last_read_[root_[output]] = end();
  }

  MemoryPlan run() && {
    for (const Node& node : graph_.nodes) {
      if (node.prim != Prim::Input) continue;
      allocate(node.result, Allocation::Input);
      plan_.allocations.back().input = static_cast<int>(node.attrs[0]);
    }
    for (now_ = 0; now_ < end(); ++now_) {
      const ScheduledStep& step = steps_[now_];
      if (step.nest) {
        place_stores(graph_.nodes[step.node], *step.nest);
      } else {
        place_results(step);
      }
    }
    for (size_t v = 0; v < root_.size(); ++v)
      plan_.allocation_of[v] = plan_.allocation_of[root_[v]];
    for (Allocation& allocation : plan_.allocations) {
      if (allocation.kind == Allocation::Arena && allocation.last_step == end())
        allocation.kind = Allocation::Output;
    }
    find_weights();
    plan_.arena_bytes = pack_arena(plan_.allocations, steps_.size());
    return std::move(plan_);
  }

 private:
  int end() const { return static_cast<int>(steps_.size()); }

  // An epilogue runs while its matmul still reads these.
  std::span<const StridedOperand> running_beside(int s) const {
    return is_epilogue(steps_[s]) ? steps_[s - 1].operands : std::span<const StridedOperand>();
  }

  void find_reads(int s) {
    const ScheduledStep& step = steps_[s];
    const Node& node = graph_.nodes[step.node];
    if (node.can_fail()) last_failure_ = s;
    if (node.prim == Prim::Write) last_read_[root_[node.operands[0]]] = s;
    for (const StridedOperand& operand : step.operands) last_read_[root_[operand.value]] = s;
    if (!step.nest) return;
    for (const StridedOperand& operand : running_beside(s)) last_read_[root_[operand.value]] = s;
    for (const Term& term : step.nest->terms) {
      if (term.reads_memory()) last_read_[root_[term.value]] = s;
    }
  }

  AllocationId add_allocation(Allocation::Kind kind, int64_t bytes) {
    plan_.allocations.push_back({kind, static_cast<size_t>(bytes), now_, now_});
    return static_cast<AllocationId>(plan_.allocations.size()) - 1;
  }

  void assign(ValueId value, AllocationId id) {
    plan_.allocation_of[value] = id;
    plan_.allocations[id].last_step = std::max(now_, last_read_[value]);
  }

  void allocate(ValueId value, Allocation::Kind kind = Allocation::Arena) {
    assign(value, add_allocation(kind, graph_.type(value).bytes()));
  }

  const Allocation& allocation(ValueId old) const {
    return plan_.allocations[plan_.allocation_of[old]];
  }

  bool may_overwrite(ValueId old, bool can_be_undone = false) const {
    const auto is_old = [&](const StridedOperand& operand) { return root_[operand.value] == old; };
    if (last_read_[old] != now_ || std::ranges::any_of(running_beside(now_), is_old)) return false;
    return allocation(old).kind != Allocation::Input ||
           ((now_ > last_failure_ || can_be_undone) && donatable_[allocation(old).input]);
  }

  void take_over(ValueId value, ValueId old) {
    Allocation& taken = plan_.allocations[plan_.allocation_of[old]];
    if (taken.kind == Allocation::Input && now_ <= last_failure_) {
      plan_.is_undoable[now_] = taken.is_updated_early = true;
    } else if (taken.kind == Allocation::Input && taken.donated_at < 0) {
      taken.donated_at = now_;
    }
    assign(value, plan_.allocation_of[old]);
    last_read_[old] = -1;
  }

  // Whether the nest reads each element of `old` only in the iteration that stores over it.
  bool reads_only_where_it_stores(const Nest& nest, ValueId old, const Store& store) const {
    const int size = size_of(graph_.type(store.value).dtype);
    return std::ranges::all_of(nest.terms, [&](const Term& term) {
      return !term.reads_memory() || root_[term.value] != old ||
             (term.kind == Term::Load && term.access == store.access &&
              size_of(graph_.type(term.value).dtype) == size);
    });
  }

  // Places an update that cannot be made in place. If an earlier version of the array was an input
  // that is now dead, it goes back there. An array that is updated repeatedly then alternates
  // between two allocations, which is easier on the cache, and may end as the input's own memory.
  void relocate(ValueId value, ValueId old) {
    const AllocationId id = former_home_[old];
    if (id >= 0 && plan_.allocations[id].last_step < now_ && now_ > last_failure_ &&
        donatable_[plan_.allocations[id].input]) {
      if (plan_.allocations[id].donated_at < 0) plan_.allocations[id].donated_at = now_;
      return assign(value, id);
    }
    allocate(value);
    former_home_[value] = allocation(old).kind == Allocation::Input ? plan_.allocation_of[old] : id;
  }

  void place_write(const Node& node, const Nest& nest) {
    const ValueId old = root_[node.operands[0]];
    const int64_t update_bytes = graph_.type(node.operands[1]).bytes();
    const bool reads_elsewhere = !reads_only_where_it_stores(nest, old, nest.stores[0]);
    // Staging copies the update, and moving copies the rest of the array. The smaller copy wins.
    if (!may_overwrite(old, ir::choose(graph_.updates_small_part(node))) ||
        (reads_elsewhere && ir::choose(2 * update_bytes >= graph_.type(old).bytes()))) {
      relocate(node.result, old);
      last_read_[old] = last_read_[old] == now_ ? -1 : last_read_[old];
      return;
    }
    take_over(node.result, old);
    former_home_[node.result] = former_home_[old];
    if (reads_elsewhere) plan_.staging[now_] = add_allocation(Allocation::Arena, update_bytes);
  }

  void place_stores(const Node& root, const Nest& nest) {
    for (const Store& store : nest.stores) {
      if (root.prim == Prim::Write && store.value == root.result) {
        place_write(root, nest);
        continue;
      }
      // An output prefers to take over an input, which saves allocating it. A temporary prefers
      // another temporary, which leaves the inputs to the outputs. An epilogue prefers its
      // matmul's result, which then never has to reach memory.
      const bool is_output = last_read_[store.value] == end();
      ValueId best = ir::kNoValue;
      for (const Term& term : nest.terms) {
        if (term.kind != Term::Load || term.access != store.access) continue;
        const ValueId old = root_[term.value];
        if (graph_.type(old).bytes() != graph_.type(store.value).bytes() || !may_overwrite(old) ||
            !reads_only_where_it_stores(nest, old, store)) {
          continue;
        }
        if (best == ir::kNoValue || (allocation(old).kind == Allocation::Input) == is_output)
          best = old;
        if (nest.block && old == graph_.nodes[steps_[now_ - 1].node].result) {
          best = old;
          break;
        }
      }
      if (best == ir::kNoValue) {
        allocate(store.value);
      } else {
        take_over(store.value, best);
      }
    }
  }

  void place_results(const ScheduledStep& step) {
    const Node& node = graph_.nodes[step.node];
    for (int i = 0; i < node.result_count; ++i) {
      const ValueId value = node.result + i;
      if (graph_.type(value).dtype == ir::DType::Token) continue;
      const int tied = Graph::tied_operand(node, i);
      if (tied < 0) {
        const bool is_dynamic = node.prim == Prim::HostCall || allocates_results(node.prim);
        allocate(value, is_dynamic ? Allocation::Dynamic : Allocation::Arena);
        continue;
      }
      const ValueId old = root_[node.operands[tied]];
      const auto readers = std::ranges::count(
          step.operands, old, [&](const StridedOperand& operand) { return root_[operand.value]; });
      // If another operand reads the same memory, the call would see its own writes.
      if (readers == 1 && may_overwrite(old, ir::choose(graph_.updates_small_part(node, i)))) {
        take_over(value, old);
      } else {
        allocate(value);
      }
    }
  }

  void find_weights() {
    std::vector<const StridedOperand*> as_weights(plan_.allocations.size());
    std::vector<bool> is_read_otherwise(plan_.allocations.size());
    const auto read = [&](ValueId value) { is_read_otherwise[plan_.allocation_of[value]] = true; };
    for (const ScheduledStep& step : steps_) {
      const Node& node = graph_.nodes[step.node];
      if (node.prim == Prim::Write) read(node.operands[0]);
      for (size_t i = 0; i < step.operands.size(); ++i) {
        const StridedOperand& operand = step.operands[i];
        const StridedOperand*& first = as_weights[plan_.allocation_of[operand.value]];
        if (first == nullptr) first = &operand;
        if (i == 0 || i > weight_count(node) || operand.region != first->region)
          read(operand.value);
      }
      if (!step.nest) continue;
      for (const Term& term : step.nest->terms) {
        if (term.reads_memory()) read(term.value);
      }
    }
    for (size_t id = 0; id < plan_.allocations.size(); ++id) {
      Allocation& a = plan_.allocations[id];
      a.is_only_weights = a.kind == Allocation::Input && a.last_step < end() &&
                          !donatable_[a.input] && !is_read_otherwise[id];
    }
  }

  const Graph& graph_;
  const std::vector<ScheduledStep>& steps_;
  const std::vector<bool>& donatable_;
  std::vector<ValueId> root_;   // by value: the value that it aliases, or itself
  std::vector<int> last_read_;  // by value: a step, or -1 once its allocation is taken over
  std::vector<AllocationId>
      former_home_;        // by value: the input that held an earlier version, or -1
  int last_failure_ = -1;  // the last step that is a check or a host call
  int now_ = 0;            // the step being planned
  MemoryPlan plan_;
};

}  // namespace

// Goes through the allocations, which are in the order of their first steps. Each gets the free
// range that fits it best, or else the end of the arena.
size_t pack_arena(std::span<Allocation> allocations, size_t steps) {
  size_t arena_bytes = 0;
  runtime::FreeList free;
  std::vector<std::vector<const Allocation*>> dying(steps);
  const auto size_of = [](const Allocation& allocation) {
    return runtime::round_up(std::max<size_t>(allocation.bytes, 1), runtime::kAlignment);
  };
  int freed_until = 0;
  for (Allocation& allocation : allocations) {
    if (allocation.kind != Allocation::Arena) continue;
    for (; freed_until < allocation.first_step; ++freed_until) {
      for (const Allocation* dead : dying[freed_until]) free.give(dead->offset, size_of(*dead));
    }
    if (const auto offset = free.take(size_of(allocation))) {
      allocation.offset = *offset;
    } else {
      allocation.offset = arena_bytes - free.take_ending_at(arena_bytes);
      arena_bytes = allocation.offset + size_of(allocation);
    }
    dying[allocation.last_step].push_back(&allocation);
  }
  return arena_bytes;
}

MemoryPlan plan_memory(const Graph& graph, const std::vector<ScheduledStep>& steps,
                       const std::vector<bool>& donatable) {
  return Planner(graph, steps, donatable).run();
}

}  // namespace tarry::cpu
