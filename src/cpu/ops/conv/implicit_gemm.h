// An implicit GEMM is a matmul whose matrices are never built. Its M, N and K each
// stand for several strided dimensions of an array: in a convolution, a row is a position in
// the batch of images, and a value of K is an input channel and a tap.
#pragma once

#include "cpu/ops/gemm/operand.h"

namespace tarry::cpu {

// For each group, c[i, j] = the sum over k of x[i, k] * y[j, k].
struct ImplicitGemm {
  // An operand's free index is the one that is not summed: i for x, and j for y.
  struct Operand {
    Axes free;  // where that index goes in the operand
    Axes k;
    Axes result;  // where the free index goes in c
    int64_t group_stride = 0;
  };

  Operand x;
  Operand y;
  int64_t groups = 1;
  int64_t result_group_stride = 0;
};

}  // namespace tarry::cpu
