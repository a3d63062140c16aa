// The machine code of one row of the kernel table: a function for each shape of tile.
#pragma once

#include <array>

#include "cpu/codegen/routine_emitter.h"
#include "cpu/ops/gemm/kernel_table.h"

namespace tarry::cpu::gemm {

// C = A @ B, or C += A @ B, for a few rows of A. Strides are in bytes. The three parts of B are
// given in the first panel, at the first K.
struct TileCall {
  const std::byte* a = nullptr;
  int64_t a_row = 0;
  const std::byte* elements = nullptr;
  int64_t panels = 1;  // each of which gives a tile
  int64_t panel_bytes = 0;
  int64_t k = 0;  // in each group
  std::byte* c = nullptr;
  int64_t c_row = 0;
  int64_t accumulates = 0;
  // Each iteration along K brings this much into L2 for later tiles.
  const std::byte* prefetch = nullptr;
  int64_t prefetch_bytes = 0;
  // A tile of several panels instead prefetches each this far ahead, unless this is 0.
  int64_t stream_distance = 0;

  // If the kernel takes any shape, each tile is `rows` x `columns`. The rows of B are still read in
  // whole vectors.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t a_step = 0;  // along K
  int64_t b_row = 0;
  int64_t next_a = 0;  // the distance to the next tile's rows, which are prefetched unless it is 0
  // An indexed kernel finds A[i, k] at row_offsets[i] + k_offsets[k], in elements.
  const int64_t* row_offsets = nullptr;
  const int64_t* k_offsets = nullptr;

  // For a B of integers.
  int64_t groups = 1;
  const std::byte* scales = nullptr;  // the scales and the zeros may be null
  const std::byte* zeros = nullptr;
  int64_t zeros_are_added = 0;  // after scaling, instead of subtracted before it
  int64_t offset = 0;

  // The rest is for kernels that scale groups. First comes each row's sum of A in each group, less
  // its zero point. Without `zeros`, those sums are multiplied by -`offset`.
  const int32_t* group_sums = nullptr;
  int64_t group_sums_row = 0;
  const int32_t* row_zeros = nullptr;
  // A row of sums of B for each panel and group, in that order. Kept with the weights they would
  // add up to a fifth to the bytes that a GEMM streams, so the first tile writes them here.
  std::byte* column_sums = nullptr;
  int64_t writes_column_sums = 0;
  int64_t padding_sum = 0;  // of the elements that pad a group of B
};

// The least K of one iteration of a vector kernel. It is 32 bits of the narrowest packing.
inline constexpr int kUnrolledK = 8;

class MicroKernels : public RoutineKernels {
 public:
  using Function = void (*)(const TileCall*);

  struct Options {
    uint8_t table_row;
    uint8_t vectors;  // in a panel's width
    // Whether integer accumulators are scaled at the end of each group, and so leave as floats.
    bool scales_groups = false;
    bool is_indexed = false;
  };

  explicit MicroKernels(Options options)
      : kernel(kernel_table()[options.table_row]), options(options) {}
  void emit(RoutineEmitter& e);

  int64_t nr() const { return options.vectors * lanes; }
  // The function for tiles that are nr wide. If the GEMM has one row in all, alternate K go to
  // separate accumulators, to hide the latency.
  Function for_rows(int64_t rows, bool is_only_row) const {
    return by_height_[variant_for(rows, is_only_row)];
  }
  // How many rows that function reads and writes, unless the kernel takes any shape.
  int64_t rows_run(int64_t rows, bool is_only_row) const {
    return heights_[variant_for(rows, is_only_row)];
  }
  // The function for tiles of any shape.
  Function for_tile(const TileCall& call, bool is_only_row) const {
    if (call.columns <= nr() - lanes) return narrow_[(call.columns - 1) >> lane_bits_];
    const size_t i = variant_for(call.rows, is_only_row);
    const bool is_usual = call.rows == heights_[i] && call.a_step << lane_bits_ == vector_bytes_ &&
                          call.b_row == options.vectors * vector_bytes_;
    return is_usual ? contiguous_[i] : by_height_[i];
  }

  // For a GEMM of one row, whose B comes from memory. A core reads several streams more quickly
  // than one, so each tile is this many whole panels. The sums are those of `for_rows`, bit for
  // bit.
  int64_t streams() const { return streams_; }
  Function for_streams() const { return streaming_; }

  const KernelDescriptor& kernel;
  const Options options;

 private:
  friend class TileScope;

  size_t variant_for(int64_t rows, bool is_only_row) const {
    size_t i = is_only_row || heights_[0] > 1 ? 0 : 1;
    while (heights_[i] < rows) ++i;
    return i;
  }

  int lane_bits_ = 0;
  int64_t vector_bytes_ = 0;
  std::array<int, 4> heights_{};
  std::array<Function, 4> by_height_{};
  std::array<Function, 3> narrow_{};      // by the width in vectors, less one
  std::array<Function, 4> contiguous_{};  // by height, for contiguous rows of A and a packed B
  int streams_ = 1;
  Function streaming_ = nullptr;
  Function configure_ = nullptr;
  Function release_ = nullptr;
};

// A thread needs one while it runs micro-kernels, since AMX's registers must be given their shapes.
class TileScope {
 public:
  explicit TileScope(const MicroKernels& kernels) : kernels_(kernels) {
    if (kernels.configure_ != nullptr) kernels.configure_(nullptr);
  }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
  ~TileScope() {
    if (kernels_.release_ != nullptr) kernels_.release_(nullptr);
  }

 private:
  const MicroKernels& kernels_;
};

// Decodes a part of one panel to floats, for when many rows of A would each repeat that work.
class Expander : public RoutineKernels {
 public:
  struct Options {
    uint8_t table_row;  // of the kernel that would decode the panel
    Packing to;         // F32 or BF16
    uint8_t vectors;
  };

  explicit Expander(Options options) : options_(options) {}
  void emit(RoutineEmitter& e);

  MicroKernels::Function run = nullptr;  // writes to `c`

 private:
  Options options_;
};

}  // namespace tarry::cpu::gemm
