// Turns a schedule into typed steps, with the address of every array.
#pragma once

#include "cpu/schedule.h"
#include "cpu/steps/actions.h"

namespace tarry::cpu {

// Moves the kernels and launches out of `schedule`. `sample` holds the runtime scalars of one run,
// for which kernels may be specialised. It may be empty.
StepList bind(Schedule& schedule, std::span<const runtime::RuntimeScalar> sample,
              const Threads& threads);

}  // namespace tarry::cpu
