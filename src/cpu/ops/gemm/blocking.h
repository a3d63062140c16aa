// How a product is divided, for the caches and among threads.
//
// A task is a block of rows against a block of columns. Its rows of `a` are staged once, and stay
// in L2 while strips of a few panels go past them. It takes the rows a slab at a time across a
// strip. A block of columns is one strip, unless the depth must be divided too.
#pragma once

#include "cpu/ops/gemm/plan.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

// The depth is divided if fewer rows than this could be staged whole.
inline constexpr int64_t kLeastBlockRows = 128;

struct Blocking {
  Blocking(const Problem& p, const Method& method, const PanelFormat& format, int64_t team);

  // Only this affects the order of the sums, and it does not depend on how `b` was packed.
  int64_t depth;
  int64_t slab_rows;
  int64_t strip_panels;
  int64_t row_blocks;
  int64_t column_blocks;
  int64_t rows;  // the most in a block
  int64_t columns;
};

}  // namespace tarry::cpu::gemm
