// The right-hand matrix of a product, packed for tiles: in panels of one width, of
// which the last is padded with zeros to whole vectors.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/ops/matmul/tiles.h"
#include "cpu/ops/transposer.h"

namespace tarry::cpu {

// How far ahead short rows are prefetched.
inline constexpr int64_t kPrefetchRows = 16;

template <class Kind = TileKernels>
struct BlockKernels {
  std::shared_ptr<const Kind> tiles;
  std::shared_ptr<const Transposer> transposer;
};

template <class T>
void copy_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to,
               bool prefetches = true) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns && prefetches; j += 64 / sizeof(T))
      __builtin_prefetch(from.at(i + kPrefetchRows, j));
    // A narrow panel's row is one line, which costs less to copy than a call does.
    columns * sizeof(T) == 64 ? std::memcpy(to.at(i, 0), from.at(i, 0), 64)
                              : std::memcpy(to.at(i, 0), from.at(i, 0), columns * sizeof(T));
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

// Runs of memory that will soon be read, which tiles fetch while they compute.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Nothing is fetched of a matrix that has neither rows nor columns.
  template <class T>
  Prefetcher(Matrix<const T> x, int64_t rows, int64_t columns) {
    if (x.column != 1) {
      x = x.transposed();
      std::swap(rows, columns);
    }
    if (x.row == columns) columns *= std::exchange(rows, 1);
    data_ = reinterpret_cast<const std::byte*>(x.data);
    runs_ = x.column == 1 ? rows : 0;
    stride_ = x.row * sizeof(T);
    length_ = columns * sizeof(T);
  }

  // For when it is as large as the `b` that tiles of this many rows are reading now.
  Prefetcher& keep_up_with(const TileKernels& tiles, int64_t rows) {
    const int64_t lines = tiles.bytes / 64;
    rate_ = 2 * ceil_div(rows, kTileRows) < 3 * lines ? Prefetch::kFastRate : 1;
    return *this;
  }

  // The share of a tile of this depth.
  Prefetch next(int64_t depth) {
    if (runs_ <= 0) return {};
    const std::byte* const place = data_ + done_;
    done_ += 32 * rate_ * depth;
    if (done_ + 16 * rate_ * depth > length_) {
      done_ = 0;
      data_ += stride_;
      --runs_;
    }
    return {place, rate_};
  }

 private:
  int64_t rate_ = 1;
  const std::byte* data_ = nullptr;
  int64_t runs_ = 0;
  int64_t stride_ = 0;
  int64_t length_ = 0;
  int64_t done_ = 0;
};

// The addend may have no data.
template <class T>
[[gnu::always_inline]] inline void run_tile(const TileKernels& tiles, Matrix<const T> a,
                                            Matrix<const T> b, Matrix<const T> addend, Matrix<T> c,
                                            int64_t rows, int64_t columns, int64_t depth,
                                            Prefetch prefetch = {}, const void* next_a = nullptr) {
  tiles.run({a.data, a.row, a.column, b.data, b.row, addend.data, addend.row, c.data, c.row, rows,
             columns, depth, prefetch, next_a});
}

template <class T>
class Panels {
 public:
  Panels(const TileKernels& tiles, T* memory, int64_t depth, int64_t columns)
      : tiles_(&tiles),
        data_(memory),
        depth_(depth),
        columns_(columns),
        width_(even_part_size(columns, tiles.width, tiles.lanes)) {}
  Panels(const TileKernels& tiles, Workspace& workspace, int64_t depth, int64_t columns)
      : Panels(tiles, workspace.take<T>(depth * round_up(columns, tiles.lanes)), depth, columns) {}

  // The one that starts at column `j`.
  Matrix<T> panel(int64_t j) const {
    const int64_t lanes = tiles_->lanes;
    return {data_ + j * depth_, std::min(width_, (columns_ - j + lanes - 1) & -lanes), 1};
  }

  void fill(const Transposer& transposer, Matrix<const T> b) const {
    // Rows are taken a few at a time across all the panels, so that memory is read in order.
    const int64_t band = b.column == 1 ? kBand : depth_;
    for (int64_t i = 0; i < depth_; i += band) {
      for (int64_t j = 0; j < columns_; j += width_) {
        const int64_t rows = std::min(band, depth_ - i);
        const int64_t columns = std::min(width_, columns_ - j);
        const Matrix<T> to = panel(j).from(i, 0);
        if (columns < to.row) std::fill_n(to.data, rows * to.row, T(0));
        b.column == 1 ? copy_rows(b.from(i, j), rows, columns, to, columns_ < kLongRow)
                      : transposer.transpose(b.from(i, j).transposed(), columns, rows, to);
      }
    }
  }

  // c = a @ these + addend, over their first `columns` and `depth`.
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows,
                int64_t columns, int64_t depth, Prefetcher* prefetch = nullptr) const {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < columns; j += width_) {
        run_tile(*tiles_, a.from(i, 0), panel(j).read(), addend.from(i, j), c.from(i, j),
                 std::min(kTileRows, rows - i), std::min(width_, columns - j), depth,
                 prefetch ? prefetch->next(depth) : Prefetch(),
                 j == 0 ? a.at(i + kTileRows, 0) : nullptr);
      }
    }
  }
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows) const {
    multiply(a, addend, c, rows, columns_, depth_);
  }

 private:
  static constexpr int64_t kBand = 4;
  // Hardware prefetches these, and does so better if left alone.
  static constexpr int64_t kLongRow = 1024 / sizeof(T);

  const TileKernels* tiles_;
  T* data_;
  int64_t depth_;
  int64_t columns_;
  int64_t width_;
};

}  // namespace tarry::cpu
