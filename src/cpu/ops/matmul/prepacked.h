// Products whose right-hand matrix was packed by an earlier product, and cached.
#pragma once

#include "cpu/ops/matmul/product.h"

namespace tarry::cpu {

// A strip is the adjacent panels that one task takes. Narrow panels are grouped to this width, so
// that a tile's rows of `a` are used again while they are in L1.
inline constexpr int64_t kMinStripColumns = 32;

// The order in which a product adds its terms without a cached copy. It follows the same order with
// one, so that no bit of a result changes when the copy appears.
struct SumOrder {
  int64_t block_depth;
  bool bias_is_last;
};

// Returns false, having computed nothing, if `cache` has no packed copy of `b` yet. `may_be_in_l2`
// says that another product has probably just read that copy.
template <class T>
bool multiply_prepacked(const Product<T>& p, SumOrder order, runtime::PackedWeights& cache,
                        bool may_be_in_l2, const BlockKernels<>& kernels, const Threads& threads,
                        int64_t team, const Epilogue* epilogue);

// Whether packing `b` is enough of the product's time to spend memory on a copy.
template <class T>
bool is_worth_prepacking(const Product<T>& p, const TileKernels& tiles) {
  // More rows than this amortise the packing.
  constexpr int64_t kMaxRows = 384;
  // A smaller matrix is packed within the caches, at little cost.
  constexpr int64_t kMinElements = 1 << 14;
  // A matrix of one strip cannot be shared among threads by its columns.
  const int64_t strip = std::max(tiles.width, kMinStripColumns);
  return p.m <= kMaxRows && p.k * p.n >= kMinElements && p.n > strip;
}

}  // namespace tarry::cpu
