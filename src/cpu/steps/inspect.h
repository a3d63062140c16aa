// Prints and verifies a list of steps, by the allocations that each action declares.
#pragma once

#include "cpu/steps/actions.h"

namespace tarry::cpu {

std::string to_string(const StepList& list, const MemoryPlan& plan);

// Throws InternalError unless each action finds what it reads: written before it, not overwritten
// through a shared part of the arena, and not yet freed. Inputs must be written only once donated,
// or else undoably.
void verify(const StepList& list, const std::vector<Allocation>& allocations);

// Of one action, without its parts or its epilogue.
struct Accesses {
  std::vector<AllocationId> reads;
  std::vector<AllocationId> writes;
};
Accesses accesses_of(const Action& action);

}  // namespace tarry::cpu
