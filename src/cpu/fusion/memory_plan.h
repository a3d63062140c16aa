// Gives each stored value an allocation. Where it is safe, a value takes over the allocation of one
// that dies in the same step, which is how updates happen in place. Temporaries share one arena.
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
    Dynamic,  // allocated in mid-run, by the routine or host call that computes it
  };
  Kind kind = Arena;
  size_t bytes = 0;
  int first_step = 0;
  int last_step = 0;  // past the last step, for an output
  size_t offset = 0;
  int input = -1;                 // an Input's index among the program's
  int donated_at = -1;            // the first step that overwrites an Input for good, or -1
  bool is_updated_early = false;  // in place, by steps that may have to be undone
  // Whether an Input is read only as weights, all in one layout. It may then come in packed form.
  bool is_only_weights = false;

  bool is_written_input() const { return donated_at >= 0 || is_updated_early; }
};

struct MemoryPlan {
  std::vector<Allocation> allocations;
  std::vector<AllocationId> allocation_of;  // by value, aliases included; -1 if never stored
  // By step: its staging buffer, or -1. A Write in place whose update reads other elements of the
  // same array computes all of the update there, and then pastes it.
  std::vector<AllocationId> staging;
  std::vector<bool> is_undoable;  // by step: whether it must save what it overwrites
  size_t arena_bytes = 0;
};

// Gives each allocation of the arena its offset, and returns the arena's size.
size_t pack_arena(std::span<Allocation> allocations, size_t steps);

// Until every check and host call has run, only small parts of inputs are overwritten, by undoable
// steps. A result that updates an operand (`Graph::tied_operand`), but could not take over its
// allocation, starts as a copy of it.
MemoryPlan plan_memory(const ir::Graph& graph, const std::vector<ScheduledStep>& steps,
                       const std::vector<bool>& donatable);

}  // namespace tarry::cpu
