// The right-hand matrix of a product, packed for tiles: in panels as wide as the widest tile, of
// which the last is padded with zeros to whole vectors.
#pragma once

#include <cstring>

#include "cpu/tiles.h"
#include "cpu/transposer.h"

namespace tarry::cpu {

// Rows that are read together, each a stream for the hardware prefetcher.
inline constexpr int64_t kStreams = 16;

template <class Kind = Tiles>
struct BlockKernels {
  std::shared_ptr<const Kind> tiles;
  std::shared_ptr<const Transposer> transposer;
};

template <class T>
void copy_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += 64 / sizeof(T))
      __builtin_prefetch(from.at(i + kStreams, j));
    std::memcpy(to.at(i, 0), from.at(i, 0), columns * sizeof(T));
  }
}

// `from` may have no data.
template <class T>
void add_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows && from.data; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) to.at(i, 0)[j] += from.at(i, 0)[j];
  }
}

// The addend may have no data.
template <class T>
void run_tile(const Tiles& tiles, Matrix<const T> a, Matrix<const T> b, Matrix<const T> addend,
              Matrix<T> c, int64_t rows, int64_t columns, int64_t depth) {
  tiles.run({a.data, a.row, a.column, b.data, b.row,
             addend.data ? static_cast<const void*>(addend.data) : kZeros.data(),
             addend.data ? addend.row : 0, c.data, c.row, rows, columns, depth});
}

template <class T>
class Panels {
 public:
  Panels(const Tiles& tiles, T* memory, int64_t depth, int64_t columns)
      : tiles_(&tiles), data_(memory), depth_(depth), columns_(columns) {}
  Panels(const Tiles& tiles, Workspace& workspace, int64_t depth, int64_t columns)
      : Panels(tiles, workspace.take<T>(depth * round_up(columns, tiles.lanes)), depth, columns) {}

  // The one that starts at column `j`.
  Matrix<T> panel(int64_t j) const {
    const int64_t lanes = tiles_->lanes;
    return {data_ + j * depth_, std::min(tiles_->width, (columns_ - j + lanes - 1) & -lanes), 1};
  }

  void fill(const Transposer& transposer, Matrix<const T> b) const {
    // Rows are taken a few at a time across all the panels, so that memory is read in order.
    const int64_t band = b.column == 1 ? kStreams : depth_;
    for (int64_t i = 0; i < depth_; i += band) {
      for (int64_t j = 0; j < columns_; j += tiles_->width) {
        const int64_t rows = std::min(band, depth_ - i);
        const int64_t columns = std::min(tiles_->width, columns_ - j);
        const Matrix<T> to = panel(j).from(i, 0);
        if (columns < to.row) std::fill_n(to.data, rows * to.row, T(0));
        b.column == 1 ? copy_rows(b.from(i, j), rows, columns, to)
                      : transposer.transpose(b.from(i, j).transposed(), columns, rows, to);
      }
    }
  }

  // c = a @ these + addend, over their first `columns` and `depth`.
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows,
                int64_t columns, int64_t depth) const {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < columns; j += tiles_->width) {
        run_tile(*tiles_, a.from(i, 0), panel(j).read(), addend.from(i, j), c.from(i, j),
                 std::min(kTileRows, rows - i), std::min(tiles_->width, columns - j), depth);
      }
    }
  }
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows) const {
    multiply(a, addend, c, rows, columns_, depth_);
  }

 private:
  const Tiles* tiles_;
  T* data_;
  int64_t depth_;
  int64_t columns_;
};

}  // namespace tarry::cpu
