// Prepares the routines that a list of steps calls.
#pragma once

#include "cpu/codegen/routine_cache.h"
#include "cpu/steps/actions.h"

namespace tarry::cpu {

// Whether the engine can do it without the library.
bool has_own_routine(const RoutineSpec& spec);

// If `sizes_vary`, it also loads what other sizes would need. Without a `library`, the engine also
// takes the work for which the library is only quicker.
std::vector<Routine> prepare_routines(std::span<const RoutineSpec> specs, bool sizes_vary,
                                      const Threads& threads, const Library* library,
                                      RoutineCache& cache);

// What the library may allocate for a routine or a host call. It is an upper estimate, since the
// library does not say.
int64_t library_scratch_bytes(const RoutineSpec& spec);

}  // namespace tarry::cpu
