// The pieces that blocked products are made of. A panel is a packed part of the right-hand matrix:
// one tile wide, with its rows adjacent in memory, so that a tile reads it from start to end.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/ops/matmul/tiles.h"
#include "cpu/ops/transposer.h"

namespace tarry::cpu {

// How far ahead to prefetch rows that are too short for the hardware's prefetcher to follow.
inline constexpr int64_t kPrefetchRows = 16;

// The generated code that a blocked product needs.
template <class Kind = TileKernels>
struct BlockKernels {
  std::shared_ptr<const Kind> tiles;
  std::shared_ptr<const Transposer> transposer;
};

template <class T>
void copy_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to,
               bool prefetches = true) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns && prefetches; j += kCacheLineBytes / sizeof(T))
      __builtin_prefetch(from.at(i + kPrefetchRows, j));
    // A narrow panel's row is one cache line. With that size a constant, the copy is inlined.
    if (columns * sizeof(T) == kCacheLineBytes) {
      std::memcpy(to.at(i, 0), from.at(i, 0), kCacheLineBytes);
    } else {
      std::memcpy(to.at(i, 0), from.at(i, 0), columns * sizeof(T));
    }
  }
}

// to += from, unless `from` has no data.
template <class T>
void add_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows && from.data; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) to.at(i, 0)[j] += from.at(i, 0)[j];
  }
}

// Deals out memory that will soon be read, a piece to each tile, to prefetch while it computes.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Prefetches nothing unless the matrix has contiguous rows or contiguous columns.
  template <class T>
  Prefetcher(Matrix<const T> x, int64_t rows, int64_t columns) {
    if (x.column != 1) {
      x = x.transposed();
      std::swap(rows, columns);
    }
    if (x.row == columns) columns *= std::exchange(rows, 1);
    row_ = reinterpret_cast<const std::byte*>(x.data);
    rows_left_ = x.column == 1 ? rows : 0;
    stride_ = x.row * sizeof(T);
    length_ = columns * sizeof(T);
  }

  template <class T>
  static Prefetcher of_range(const T* data, int64_t count) {
    return {Matrix<const T>{data, 0, 1}, 1, count};
  }

  // Sets the rate for memory that is as large as the block of `b` now in use, which `rows` rows of
  // `a` go past. At a rate of 1 it takes two tiles to fetch each line of a panel's width. The fast
  // rate is used if the tiles are too few to fetch three quarters of the block that way.
  Prefetcher& keep_up_with(const TileKernels& tiles, int64_t rows) {
    const int64_t fetched = ceil_div(rows, kTileRows) * Prefetch::kBytesPerStep;
    const int64_t needed = tiles.width_bytes / kCacheLineBytes * kCacheLineBytes;
    rate_ = fetched < needed * 3 / 4 ? Prefetch::kFastRate : 1;
    return *this;
  }

  // The piece for a tile of this depth.
  Prefetch next(int64_t depth) {
    if (rows_left_ <= 0) return {};
    const std::byte* const start = row_ + done_;
    const int64_t piece = Prefetch::kBytesPerStep * rate_ * depth;
    done_ += piece;
    // What is left of a row is skipped if it is under half a piece.
    if (done_ + piece / 2 > length_) {
      done_ = 0;
      row_ += stride_;
      --rows_left_;
    }
    return {start, rate_};
  }

 private:
  int64_t rate_ = 1;
  const std::byte* row_ = nullptr;
  int64_t rows_left_ = 0;
  int64_t stride_ = 0;  // these three are in bytes
  int64_t length_ = 0;
  int64_t done_ = 0;
};

// c = a @ b + addend, for one tile. The addend may have no data.
template <class T>
[[gnu::always_inline]] inline void run_tile(const TileKernels& tiles, Matrix<const T> a,
                                            Matrix<const T> b, Matrix<const T> addend, Matrix<T> c,
                                            int64_t rows, int64_t columns, int64_t depth,
                                            Prefetch prefetch = {}, const void* next_a = nullptr) {
  tiles.run({a.data, a.row, a.column, b.data, b.row, addend.data, addend.row, c.data, c.row, rows,
             columns, depth, prefetch, next_a});
}

// A matrix of `depth` x `columns` as consecutive panels of one width. The last may be narrower, and
// is padded with zeros to whole vectors. It does not own its memory.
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

  // The panel that starts at column `j`.
  Matrix<T> panel(int64_t j) const {
    return {data_ + j * depth_, std::min(width_, whole_vectors(columns_ - j, tiles_->lanes)), 1};
  }

  void pack(const Transposer& transposer, Matrix<const T> b) const {
    const bool is_row_major = b.column == 1;
    const int64_t band = is_row_major ? kCopiedRows : depth_;
    for (int64_t i = 0; i < depth_; i += band) {
      for (int64_t j = 0; j < columns_; j += width_) {
        const int64_t rows = std::min(band, depth_ - i);
        const int64_t columns = std::min(width_, columns_ - j);
        const Matrix<T> to = panel(j).from(i, 0);
        if (columns < to.row) std::fill_n(to.data, rows * to.row, T(0));
        if (is_row_major) {
          copy_rows(b.from(i, j), rows, columns, to, columns_ < kLongRow);
        } else {
          transposer.transpose(b.from(i, j).transposed(), columns, rows, to);
        }
      }
    }
  }

  // c = a @ panels + addend, using only the panels' first `columns` columns and `depth` rows.
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows,
                int64_t columns, int64_t depth, Prefetcher* prefetcher = nullptr) const {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      for (int64_t j = 0; j < columns; j += width_) {
        run_tile(*tiles_, a.from(i, 0), panel(j).read(), addend.from(i, j), c.from(i, j),
                 std::min(kTileRows, rows - i), std::min(width_, columns - j), depth,
                 prefetcher ? prefetcher->next(depth) : Prefetch(),
                 j == 0 ? a.at(i + kTileRows, 0) : nullptr);
      }
    }
  }
  void multiply(Matrix<const T> a, Matrix<const T> addend, Matrix<T> c, int64_t rows) const {
    multiply(a, addend, c, rows, columns_, depth_);
  }

 private:
  // A row-major matrix is copied this many rows at a time across all the panels, so that its memory
  // is read nearly in order.
  static constexpr int64_t kCopiedRows = 4;
  // The hardware prefetches rows this long, and does so better if left alone.
  static constexpr int64_t kLongRow = 1024 / sizeof(T);

  const TileKernels* tiles_;
  T* data_;
  int64_t depth_;
  int64_t columns_;
  int64_t width_;
};

}  // namespace tarry::cpu
