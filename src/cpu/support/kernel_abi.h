// How a generated kernel is called.
#pragma once

#include <cstdint>
#include <memory>

namespace tarry::cpu {

// `arguments` holds the addresses, strides and scalars. `bounds` holds the start and the end of
// each axis, for this task. `scratch` is the calling thread's own.
using KernelFunction = void (*)(const int64_t* arguments, const int64_t* bounds, void* scratch);

struct Code {
  KernelFunction function = nullptr;
  std::shared_ptr<void> module;  // keeps the function loaded
};

// Scratch is a few slots. In each, one stage of a row can save a value of up to 8 bytes for every
// column, which a later stage then need not compute again.
inline constexpr int64_t kScratchColumns = int64_t{1} << 15;
inline constexpr int kScratchSlots = 8;
// The 17 extra cache lines keep a column's slots from being a multiple of 4 KiB apart, where they
// would share a set of L1.
inline constexpr int64_t kScratchSlotBytes = 8 * kScratchColumns + int64_t{17} * 64;

}  // namespace tarry::cpu
