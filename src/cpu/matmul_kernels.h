// The generated inner loops of a matrix product. They serve every shape. Strides are in elements.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/host.h"
#include "cpu/writer.h"

namespace tarry::cpu {

// c[rows, columns] = a[rows, depth] @ b[depth, columns] + addend, all in registers. `b` is read in
// whole vectors.
struct Tile {
  const void* a;
  int64_t a_row;
  int64_t a_step;
  const void* b;
  int64_t b_row;
  const void* addend;
  int64_t addend_row;
  void* c;
  int64_t c_row;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  // An indexed tile finds a[i, k] at row_offsets[i] + step_offsets[k] instead.
  const int64_t* row_offsets;
  const int64_t* step_offsets;
};

// to[j, i] = from[i, j] + addend[j, i], for i and j in whole vectors.
struct Transposition {
  const void* from;
  int64_t from_row;
  const void* addend;
  int64_t addend_row;
  void* to;
  int64_t to_row;
  int64_t rows;
  int64_t columns;
};

// sums[i] = x . rows[i], for i below `count`, which is at most kDotRows.
struct Dots {
  const void* x;
  const void* rows;
  int64_t row;
  void* sums;
  int64_t count;
  int64_t depth;
};

struct MatmulKernels {
  static constexpr int kTileRows = 6;
  static constexpr int kDotRows = 8;

  int lanes = 0;
  std::vector<void (*)(const Tile*)> tiles;  // by the number of vectors in a row, less one
  void (*transpose)(const Transposition*) = nullptr;
  void (*one_row)(const Tile*) = nullptr;  // as wide as the widest tile
  void (*dots)(const Dots*) = nullptr;
  std::shared_ptr<void> code;
};

// For F32 or F64. If `indexed`, the tiles are, and the last two members are left out.
// Returns the names of the functions, in the order of the members above.
std::vector<std::string> emit_matmul_kernels(Writer& w, ir::DType dtype, bool indexed,
                                             const Target& target);
MatmulKernels bind_matmul_kernels(const Module& module, ir::DType dtype, const Target& target);

}  // namespace tarry::cpu
