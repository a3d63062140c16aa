// Products with weights that were packed earlier.
#pragma once

#include "cpu/ops/matmul/product.h"

namespace tarry::cpu {

// How the product would be summed otherwise. Following that keeps every bit of the result.
struct Summation {
  int64_t depth;
  bool bias_is_last;
};

// Gives false, and computes nothing, if there is no packed copy of `b`. It `is_recent` if it is
// likely to have been read just before.
template <class T>
bool multiply_prepacked(const Product<T>& p, Summation order, runtime::PackedWeights& packed_b,
                        bool is_recent, const BlockKernels<>& kernels, const Threads& threads,
                        int64_t team);

// With more rows, or a smaller matrix, packing costs too little to spend memory on.
template <class T>
bool is_worth_prepacking(const Product<T>& p, const TileKernels& tiles) {
  return p.m <= 384 && p.k * p.n >= 1 << 14 && p.n > std::max<int64_t>(tiles.width, 32);
}

}  // namespace tarry::cpu
