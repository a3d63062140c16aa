// How a generated kernel is called.
#pragma once

#include <cstdint>

namespace tarry::cpu {

// `bounds` holds the start and the end of each axis. `scratch` is the calling thread's own.
using KernelFunction = void (*)(const int64_t* arguments, const int64_t* bounds, void* scratch);

// A row can keep a value of each of this many columns for its later stages, in each slot.
inline constexpr int64_t kScratchColumns = int64_t{1} << 15;
inline constexpr int kScratchSlots = 8;
inline constexpr int64_t kScratchSlotBytes = 8 * kScratchColumns + 1088;  // slots differ mod 4 KiB

}  // namespace tarry::cpu
