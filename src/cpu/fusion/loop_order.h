// Turns a nest's axes into loops: merges them, picks the one to vectorise, and orders them.
#pragma once

#include <vector>

#include "cpu/fusion/space.h"

namespace tarry::cpu {

struct Loop {
  Axis axis;
  ir::Dims strides;  // one for each of the accesses given to `order_loops`
};

struct LoopOrder {
  std::vector<Loop> loops;  // rows, then columns; at least one row
  Loop unrolled;            // of extent 1 if there is none
  int rows = 0;
  int vector_loop = 0;
  bool all_contiguous = true;  // whether the vector loop has only strides of 0 and 1
};

// A value of `vectorised` that picks the loop that would be best if every loop were long.
inline constexpr int kBestIfLong = -2;

// `accesses` are those of the loads, stores and positions. The cheapest loop is vectorised, unless
// `vectorised` is the index of one. That loop becomes the innermost of its kind, row or column.
LoopOrder order_loops(const std::vector<Axis>& axes, const std::vector<Access>& accesses, int lanes,
                      int instructions, int vectorised = -1);

}  // namespace tarry::cpu
