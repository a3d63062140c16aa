// The micro-kernels of matrix products. A tile is a few rows and a few vectors of columns of the
// result, whose sums stay in registers for the whole depth. Each step of depth loads one row of `b`
// and multiplies it by one broadcast element from each row of `a`. Strides are in elements.
#pragma once

#include <array>

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

// Six rows of sums, with a row of `b` and an element of `a`, fill 15 of 16 registers at a width of
// two vectors, and 29 of 32 at four.
inline constexpr int64_t kTileRows = 6;
// A slab is the rows that a task finishes together. This many are whole tiles, whole vectors to
// transpose, and whole cache lines of a transposed matrix.
inline constexpr int64_t kSlabRows = 8 * kTileRows;
// `team_for` counts ordinary vector instructions, and tiles get through about this many
// multiply-adds in the time of one.
inline constexpr int64_t kMultiplyAddsPerWork = 4;

// Memory that a tile brings into L2 while it computes, for the tiles that come later.
struct Prefetch {
  // At a rate of 1, a tile fetches this much for each step of depth: a cache line in two steps.
  static constexpr int64_t kBytesPerStep = 32;
  // For when few tiles share the fetching of a block.
  static constexpr int64_t kFastRate = 3;

  const void* start = nullptr;
  int64_t rate = 1;  // 1 or kFastRate
};

// c[rows, columns] = a[rows, depth] @ b[depth, columns] + addend. The rows of all but `a` are
// contiguous, and those of `b` are read in whole vectors.
struct Tile {
  const void* a;
  int64_t a_row;
  int64_t a_step;  // along the depth
  const void* b;
  int64_t b_row;
  const void* addend;  // or null
  int64_t addend_row;
  void* c;
  int64_t c_row;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Prefetch prefetch;
  const void* next_a;  // the next tile's `a`, to be prefetched too, or null
  // An indexed tile finds a[i, k] at row_offsets[i] + step_offsets[k] instead.
  const int64_t* row_offsets;
  const int64_t* step_offsets;
};

class TileKernels : public RoutineKernels {
 public:
  void emit(RoutineEmitter& e);

  void run(const Tile& tile) const {
    const int64_t vectors = (tile.columns + lanes - 1) >> lane_bits_;
    const bool is_wide = vectors * lanes == width;
    if (tile.rows == kTileRows) {
      if (tile.a_step == 1) return row_major_[vectors - 1](&tile);
      if (tile.a_row == 1 && is_wide) return column_major_(&tile);
    }
    const bool is_short = is_wide && tile.rows <= 2 * std::ssize(short_);
    (is_short ? short_[(tile.rows - 1) / 2] : general_[vectors - 1])(&tile);
  }

  int64_t width = 0;  // the most columns that a tile has
  int64_t width_bytes = 0;

 protected:
  bool indexed_ = false;

 private:
  using Function = void (*)(const Tile*);

  int lane_bits_ = 0;
  // Each array of four is indexed by the width in vectors, less one.
  std::array<Function, 4> general_{};
  std::array<Function, 4> row_major_{};  // for all kTileRows rows of a row-major `a`
  Function column_major_ = nullptr;      // likewise, at the full width
  std::array<Function, 2> short_{};      // at the full width, for up to two rows and up to four
};

// For tiles that have tables of offsets, and whose strides of `a` are 0.
struct IndexedTileKernels : TileKernels {
  IndexedTileKernels() { indexed_ = true; }
};

}  // namespace tarry::cpu
