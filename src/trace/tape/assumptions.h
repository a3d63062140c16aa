// What a program for an accelerator takes for granted about its runtime scalars. With a constant
// offset, a view is a slice, which XLA can fuse and shard. So offsets count as fixed until they
// have changed.
#pragma once

#include <span>
#include <vector>

#include "runtime/backend.h"

namespace tarry::trace {

// That `scalar` is `step` more than runtime scalar `base`, or than zero if that is -1.
struct Assumption {
  int scalar;
  int base;
  uint64_t step;

  bool holds(std::span<const runtime::RuntimeScalar> runtime_scalars) const {
    return static_cast<uint64_t>(runtime_scalars[scalar]) -
               (base < 0 ? 0 : runtime_scalars[base]) ==
           step;
  }
};

// The run for which a tape is lowered.
struct Sample {
  ir::Placement placement;
  std::span<const runtime::RuntimeScalar> runtime_scalars;  // the tape's own, if empty
  std::vector<bool> has_varied;                             // by runtime scalar; may be empty

  bool may_assume(int64_t scalar) const { return has_varied.empty() || !has_varied[scalar]; }
};

}  // namespace tarry::trace
