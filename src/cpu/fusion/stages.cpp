#include "cpu/fusion/stages.h"

#include <algorithm>

namespace tarry::cpu {
namespace {

uint64_t axes_of(const Pattern& pattern) {
  uint64_t axes = 0;
  for (size_t a = 0; a < pattern.size(); ++a) axes |= uint64_t{pattern[a] != kZeroStride} << a;
  return axes;
}

// Finds what each stage must compute, going back from its reductions and stores. A per-column value
// that an earlier stage also computed is saved to scratch there, while slots last. `rows` has a bit
// for each row axis.
void share_work(const Kernel& kernel, uint64_t rows, Stages& plan) {
  const int count = static_cast<int>(kernel.body.size());
  std::vector<int> first_stage(count, -1);
  int slots = 0;
  for (int s = 0; s < std::ssize(plan.stages); ++s) {
    Stage& stage = plan.stages[s];
    std::vector<bool>& needed = stage.computes;
    needed.resize(count);
    for (int reduction : stage.reductions) needed[kernel.body[reduction].operands[0]] = true;
    for (const Kernel::Store& store : stage.stores) needed[store.instruction] = true;
    for (int i = count; i-- > 0;) {
      if (!needed[i] || (plan.axes[i] & ~rows) == 0) continue;
      const Instruction& instruction = kernel.body[i];
      // A plain load is as quick to repeat, and scratch holds only whole vectors.
      const bool worth_saving = kernel.has_scratch && instruction.operands[0] >= 0 &&
                                (plan.axes[i] >> kernel.vector_axis & 1) != 0;
      if (first_stage[i] >= 0 && worth_saving && plan.slot[i] < 0 && slots < kScratchSlots) {
        plan.slot[i] = slots++;
        plan.stages[first_stage[i]].saves.push_back(i);
      }
      if (plan.slot[i] >= 0) {
        needed[i] = false;
        stage.restores.push_back(i);
        continue;
      }
      if (first_stage[i] < 0) first_stage[i] = s;
      for (int operand : instruction.operands) {
        if (operand >= 0) needed[operand] = true;
      }
    }
  }
}

}  // namespace

Stages plan_stages(const Kernel& kernel) {
  const size_t count = kernel.body.size();
  const uint64_t rows = (uint64_t{1} << kernel.row_axes) - 1;
  Stages plan{std::vector<uint64_t>(count), std::vector<int>(count), std::vector<int>(count, -1)};
  const auto ensure_stage = [&](int stage) {
    if (std::ssize(plan.stages) <= stage) plan.stages.resize(stage + 1);
  };
  for (size_t i = 0; i < count; ++i) {
    const Instruction& instruction = kernel.body[i];
    if (instruction.pattern >= 0) plan.axes[i] = axes_of(kernel.patterns[instruction.pattern]);
    for (int operand : instruction.operands) {
      if (operand < 0) continue;
      plan.axes[i] |= plan.axes[operand];
      plan.ready[i] = std::max(plan.ready[i], plan.ready[operand]);
    }
    if (instruction.is_reduction()) {
      plan.axes[i] = rows;
      ensure_stage(plan.ready[i]);
      plan.stages[plan.ready[i]++].reductions.push_back(static_cast<int>(i));
    }
  }
  std::vector<Kernel::Store> column_stores;
  for (const Kernel::Store& store : kernel.stores) {
    const bool per_column = (axes_of(kernel.patterns[store.pattern]) & ~rows) != 0;
    (per_column ? column_stores : plan.row_stores).push_back(store);
    if (per_column) ensure_stage(plan.ready[store.instruction]);
  }
  if (!column_stores.empty()) plan.stages.back().stores = std::move(column_stores);
  share_work(kernel, rows, plan);
  return plan;
}

}  // namespace tarry::cpu
