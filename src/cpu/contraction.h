// A matrix product whose rows, columns and depth each run over several strided dimensions, as a
// convolution's do. It never builds the matrices: tiles index one, and the other is packed in
// blocks.
#pragma once

#include "cpu/matmul_kernels.h"
#include "ir/strided.h"

namespace tarry::cpu {

// The positions of some dimensions, in order. Here a stride may be negative.
using Walk = ir::Strided;

// c[i, j] = the sum over k of x[i, k] * y[j, k], for each group.
struct Contraction {
  struct Side {
    Walk own;     // i in x, or j in y
    Walk depth;   // k
    Walk result;  // the same index in c
    int64_t group = 0;
  };

  Side x;
  Side y;
  int64_t groups = 1;
  int64_t result_group = 0;
};

// `bias`, if any, has an element for each j of each group.
template <class T>
void contract(const Contraction& shape, const T* x, const T* y, const T* bias, T* c,
              const MatmulKernels& kernels, const Threads& threads);

}  // namespace tarry::cpu
