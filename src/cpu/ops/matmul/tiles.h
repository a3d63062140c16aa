// The innermost loop of a matrix product. Strides are in elements.
#pragma once

#include <array>

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

inline constexpr int64_t kTileRows = 6;

// Memory that a tile fetches while it computes, for whatever comes next.
struct Prefetch {
  static constexpr int64_t kFastRate = 3;

  const void* start = nullptr;
  int64_t rate = 1;  // lines for every two steps of depth: 1 or kHurry
};

// c[rows, columns] = a[rows, depth] @ b[depth, columns] + addend, all in registers. `b` is read in
// whole vectors.
struct Tile {
  const void* a;
  int64_t a_row;
  int64_t a_step;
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
  const void* next_a;  // the next tile's, which is also fetched meanwhile, or null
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
      if (tile.a_step == 1) return of_rows_[vectors - 1](&tile);
      if (tile.a_row == 1 && is_wide) return of_columns_(&tile);
    }
    const bool is_short = is_wide && tile.rows <= 2 * std::ssize(short_);
    (is_short ? short_[(tile.rows - 1) / 2] : any_[vectors - 1])(&tile);
  }

  int64_t width = 0;  // the most columns
  int64_t bytes = 0;  // of so many

 protected:
  bool indexed_ = false;

 private:
  using Function = void (*)(const Tile*);

  int lane_bits_ = 0;
  std::array<Function, 4> any_{};  // by the number of vectors
  std::array<Function, 4> of_rows_{};
  Function of_columns_ = nullptr;
  std::array<Function, 2> short_{};  // of the full width, with two rows and with four
};

struct IndexedTileKernels : TileKernels {
  IndexedTileKernels() { indexed_ = true; }
};

}  // namespace tarry::cpu
