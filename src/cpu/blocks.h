// What the blocked products share: sizes of blocks, strided matrices, and transposition.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>

#include "cpu/matmul_kernels.h"

namespace tarry::cpu {

inline constexpr int64_t kTileRows = MatmulKernels::kTileRows;
alignas(64) inline constexpr std::array<std::byte, 256> kZeros{};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size of each of the fewest equal parts, in whole units, that are no larger than `most`.
inline int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = ceil_div(total, unit);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

// Where part `i` starts, of `parts` that share `total` in whole units.
inline int64_t edge_of(int64_t total, int64_t unit, int64_t i, int64_t parts) {
  return std::min(total, ceil_div(total, unit) * i / parts * unit);
}

// As much as stays in a core's own cache beside what streams past it.
inline int64_t block_bytes() {
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::clamp<int64_t>(cache / 2, 128 << 10, 1 << 20);
}

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row = 0;
  int64_t column = 0;

  T* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  Matrix from(int64_t i, int64_t j) const { return {at(i, j), row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// to[j, i] = from[i, j] + addend[j, i]. The addend may have no data, and the other two have rows.
template <class T>
void transpose(const MatmulKernels& kernels, Matrix<const T> from, int64_t rows, int64_t columns,
               Matrix<const T> addend, Matrix<T> to) {
  const int64_t lanes = kernels.lanes;
  const auto squares = [&](int64_t i, int64_t j, int64_t length) {
    const void* add = addend.data ? static_cast<const void*>(addend.at(j, i)) : kZeros.data();
    const Transposition call{from.at(i, j), from.row, add,   addend.row,
                             to.at(j, i),   to.row,   lanes, length};
    kernels.transpose(&call);
  };
  if (from.column != 1 || rows < lanes || columns < lanes) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i)
        *to.at(j, i) = *from.at(i, j) + (addend.data ? *addend.at(j, i) : T(0));
    }
    return;
  }
  // The last squares overlap those before them.
  for (int64_t i = 0; i < rows; i += lanes) {
    squares(std::min(i, rows - lanes), 0, columns & -lanes);
    if (columns % lanes != 0) squares(std::min(i, rows - lanes), columns - lanes, lanes);
  }
}

}  // namespace tarry::cpu
