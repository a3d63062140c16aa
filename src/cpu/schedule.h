// All that is decided about a graph before any code is generated.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/fusion/kernel.h"
#include "cpu/fusion/memory_plan.h"
#include "runtime/backend.h"

namespace tarry::cpu {

// Tests turn this on, to verify the graph or the steps after every pass.
inline std::atomic<bool> verifies_passes = false;
void verify_after(std::string_view pass, const std::function<void()>& verify);

struct Schedule {
  // `known` is asked which kernels are compiled already, and gets no new ones. It may be null if
  // the sizes are fixed.
  Schedule(ir::Graph source, const std::vector<bool>& donatable, const Target& target,
           KernelCache* known);

  std::vector<AllocationId> outputs() const;

  ir::Graph graph;  // after the passes
  std::vector<ScheduledStep> steps;
  MemoryPlan plan;
  // One of each for every step that has a nest.
  std::vector<Kernel> kernels;
  std::vector<Launch> launches;
  // If the sizes vary: kernels to compile now, so that a call with other sizes compiles nothing.
  std::vector<Kernel> for_other_sizes;
};

// For profiles and dumps. A nest is named for its costliest primitives, like `fused(exp,
// reduce_sum, div)`.
runtime::StepInfo describe(const ir::Graph& graph, const ScheduledStep& step);

std::vector<ArrayType> operand_types(const ir::Graph& graph, const ScheduledStep& step);

}  // namespace tarry::cpu
