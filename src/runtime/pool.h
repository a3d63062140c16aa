// Host memory that is reused and not freed, since faulting in fresh pages costs more than most
// kernels. Any thread may call these.
#pragma once

#include <cstddef>

#include "runtime/out_of_memory.h"

namespace tarry::runtime {

inline constexpr size_t kAlignment = 64;

namespace pool {

// Requests below this size are not worth pooling, and malloc keeps them anyway.
inline constexpr size_t kSmallest = size_t{32} << 10;
// The pool grows by at least this much at a time, unless memory is short.
inline constexpr size_t kSegmentBytes = size_t{64} << 20;

// Gives up idle memory and packed weights before it throws OutOfMemory.
void* allocate(size_t bytes);
// False if allocating this much would pass a cgroup's limit, which headroom.h does not see.
bool fits_in_cgroup(size_t bytes);
// Returns false, and does nothing, if `data` did not come from `allocate`.
bool release(void* data);
// Gives the system back what is not in use.
void trim();
// The same for free memory alone: packed weights stay.
void return_free_pages();
// Bytes mapped, whether in use or not.
size_t reserved_bytes();

}  // namespace pool
}  // namespace tarry::runtime
