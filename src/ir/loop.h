// The body of a Loop.
#pragma once

#include "ir/graph.h"

namespace tarry::ir {

// Its Inputs are the iteration's number as an s64, and then the carried, the invariant and the
// scanned values. Its outputs are the next carried values, and then the collected ones.
//
// The Loop has an operand for each of those Inputs but the first, and a result for each output.
// For one that is scanned or collected it has `count` of them in a row.
struct LoopBody final : Callee {
  const std::string& name() const override { return text; }
  bool can_fail() const override { return false; }

  Graph graph;
  int64_t count = 0;
  int carried = 0;
  int invariant = 0;
  std::string text;
};

}  // namespace tarry::ir
