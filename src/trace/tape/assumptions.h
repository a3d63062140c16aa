// What a program for an accelerator takes for granted about its words. With a constant offset, a
// view is a slice, which XLA can fuse and shard. So offsets count as fixed until they have changed.
#pragma once

#include <span>
#include <vector>

#include "runtime/backend.h"

namespace tarry::trace {

// That `word` is `step` more than word `base`, or than zero if that is -1.
struct Assumption {
  int word;
  int base;
  uint64_t step;

  bool holds(std::span<const runtime::Word> words) const {
    return static_cast<uint64_t>(words[word]) - (base < 0 ? 0 : words[base]) == step;
  }
};

// The run for which a tape is lowered.
struct Sample {
  ir::Placement placement;
  std::span<const runtime::Word> words;  // the tape's own, if empty
  std::vector<bool> has_varied;          // by word; may be empty

  bool may_assume(int64_t word) const { return has_varied.empty() || !has_varied[word]; }
};

}  // namespace tarry::trace
