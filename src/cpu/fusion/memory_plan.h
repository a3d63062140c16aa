// Gives each stored value a block of memory. A value takes over the block of one that dies in
// the same step where that is safe, and the short-lived blocks share one arena.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/fusion/fusion.h"

namespace tarry::cpu {

using AllocationId = int;

struct Allocation {
  enum Kind : uint8_t {
    Input,    // the caller's buffer
    Arena,    // at `offset` in the arena
    Output,   // allocated before the first step
    Dynamic,  // allocated by the call that makes it
  };
  Kind kind = Arena;
  size_t bytes = 0;
  int first_step = 0;
  int last_step = 0;  // past the last step, for an output
  size_t offset = 0;
  int input = -1;
  int donated_at = -1;  // the first step that overwrites an Input
};

struct MemoryPlan {
  std::vector<Allocation> allocations;
  std::vector<AllocationId> allocation_of;  // by value, aliases included; -1 if never stored
  // By step: where a Write that reads what it replaces puts its update first, or -1.
  std::vector<AllocationId> staging;
  size_t arena_bytes = 0;
};

// A tied result whose block is not its operand's starts as a copy of that operand.
MemoryPlan plan_memory(const ir::Graph& graph, const std::vector<Step>& steps,
                       const std::vector<bool>& donatable);

}  // namespace tarry::cpu
