// Products with weights that were packed in an earlier run.
#pragma once

#include "cpu/product.h"

namespace tarry::cpu {

// How the product would be summed otherwise. Following that keeps every bit of the result.
struct Summation {
  int64_t depth;
  bool bias_is_last;
};

// Gives false, and computes nothing, if there is no packed copy of `b`.
template <class T>
bool multiply_by_kept(const Product<T>& p, Summation order, runtime::Derivatives& of_b,
                      const BlockKernels<>& kernels, const Threads& threads, int64_t team);

}  // namespace tarry::cpu
