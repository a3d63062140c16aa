// Gives a list of steps its machine code: compiles the kernels, and prepares the routines.
#pragma once

#include "cpu/steps/actions.h"

namespace tarry::cpu {

// If `sizes_vary`, it also loads what other sizes would need.
Linked link(const StepList& list, bool sizes_vary, const Host& host, KernelCache& cache);

// What the library may allocate for a routine or a host call. It is an upper estimate, since the
// library does not say.
int64_t library_scratch_bytes(const RoutineSpec& spec);

}  // namespace tarry::cpu
