// Loops over several strided arrays at once.
#pragma once

#include <array>

#include "ir/type.h"

namespace tarry::cpu {

// Calls `visit` for each index of the first `rank` dimensions, in row-major order, with that
// index's offset in each of N arrays. `positions` holds their offsets at index zero.
template <size_t N, class Visit>
void for_each_index(const ir::Dims& shape, size_t rank,
                    const std::array<const ir::Dims*, N>& strides, std::array<int64_t, N> positions,
                    const Visit& visit, size_t dim = 0) {
  if (dim == rank) return visit(positions);
  for (int64_t i = 0; i < shape[dim]; ++i) {
    for_each_index(shape, rank, strides, positions, visit, dim + 1);
    for (size_t k = 0; k < N; ++k) positions[k] += (*strides[k])[dim];
  }
}

}  // namespace tarry::cpu
