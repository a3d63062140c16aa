// An implicit GEMM is a matrix product whose matrices are never built. Its rows, columns and depth
// each stand for several strided dimensions of an array: in a convolution, a row is a position in
// the batch of images, and a step of depth is an input channel and a tap.
#pragma once

#include "cpu/ops/gemm/source.h"
#include "cpu/ops/matmul/panels.h"

namespace tarry::cpu {

// For each group, c[i, j] = the sum over k of x[i, k] * y[j, k].
struct ImplicitGemm {
  // An operand's free index is the one that is not summed: i for x, and j for y.
  struct Operand {
    Axes free;    // where that index goes in the operand
    Axes depth;   // where k does
    Axes result;  // where the free index goes in c
    int64_t group_stride = 0;
  };

  Operand x;
  Operand y;
  int64_t groups = 1;
  int64_t result_group_stride = 0;
};

// `bias` has an element for each j of each group. It, `packed_y` and `epilogue` may be null.
// With an epilogue there is one group, and c is dense and row-major.
template <class T>
void run_implicit_gemm(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c,
                       const BlockKernels<IndexedTileKernels>& kernels, const Threads& threads,
                       runtime::PackedWeights* packed_y, const Epilogue* epilogue);

}  // namespace tarry::cpu
