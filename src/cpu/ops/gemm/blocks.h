// The two sides of one block of a product, and the loop that multiplies them. Depths here count the
// padding of each group, and a range of them is whole groups unless there is only one.
#pragma once

#include "cpu/ops/gemm/plan.h"

namespace tarry::cpu::gemm {

// Consecutive panels.
struct PanelBlock {
  const std::byte* data = nullptr;
  const PanelFormat* format = nullptr;
  int64_t count = 0;
  bool zeros_are_added = false;
  int64_t first_depth = 0;           // they lack the elements before this
  std::byte* column_sums = nullptr;  // room for those of TileCall, at the staged depth

  const std::byte* panel(int64_t p) const { return data + p * format->panel_bytes(); }
  // The members of a call that describe `b`.
  TileCall call_for(Range depth, int64_t step) const;
};

// Deals out memory that will soon be read, for the tiles to prefetch as they go. It is evenly
// spaced pieces, such as the same range of depth in some panels.
class PrefetchStream {
 public:
  PrefetchStream() = default;
  // It is spread over this many steps of the kernels.
  PrefetchStream(const std::byte* start, int64_t piece_bytes, int64_t pieces, int64_t stride,
                 int64_t steps)
      : piece_(start),
        piece_bytes_(piece_bytes),
        stride_(stride),
        bytes_per_step_(ceil_div(piece_bytes * pieces, steps)) {}

  // Gives a call of this many steps its share.
  void deal(TileCall& call, int64_t steps) {
    call.prefetch = piece_ != nullptr ? piece_ + done_ : call.a;
    call.prefetch_bytes = bytes_per_step_;
    for (done_ += bytes_per_step_ * steps; done_ > piece_bytes_; done_ -= piece_bytes_)
      piece_ += stride_;
  }

 private:
  const std::byte* piece_ = nullptr;
  int64_t piece_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t bytes_per_step_ = 0;
  int64_t done_ = 0;
};

// Rows of `a`, copied into the form that a method's kernels read.
class StagedRows {
 public:
  // Takes room for up to this many rows at this depth.
  StagedRows(const Method& method, const PanelFormat& format, int64_t rows, int64_t depth,
             Workspace& workspace);

  // For integers in several groups, the caller puts each row's zero point here before `stage`.
  int32_t* zeros() const { return zeros_; }
  void stage(const Source& a, const std::byte* data, Range rows, Range depth);
  // Floats may instead be written here, with this stride in elements, before a call of `complete`.
  std::byte* data() const { return data_; }
  int64_t stride() const { return stride_ / kind_.a_element_bytes(); }
  void complete(int64_t rows);
  // Zeroes the rest of the last tile, so that it adds nothing to the sums of rows past `rows`.
  void clear_spare_rows(int64_t rows);
  // Makes it one row of ones, with zeros for the padding.
  void stage_ones(int64_t unpadded_depth);
  // The sum of a row's integers, if they are needed to take a zero point off `b`; otherwise 0.
  int32_t total(int64_t row) const { return group_sums_ ? group_sums_[row] : 0; }

  // Writes the sums of some staged rows times `b`, or adds to them. `sums` needs room for whole
  // tiles, and `sums_row` is in words. The thread must hold a TileScope.
  void multiply(Range rows, const PanelBlock& b, std::byte* sums, int64_t sums_row,
                bool accumulates, PrefetchStream& prefetch) const;

 private:
  int64_t groups() const { return format_.groups > 1 ? depth_.count / format_.group_depth : 1; }
  // Where the bytes of integers go, which the Shorts multiplier needs widened afterwards.
  std::byte* narrow_row(int64_t i) const { return narrow_ + i * stride_; }

  const Method& method_;
  const TileKind& kind_;
  const PanelFormat& format_;
  int64_t stride_;  // in bytes
  std::byte* data_;
  std::byte* narrow_;
  int32_t* group_sums_ = nullptr;
  int32_t* zeros_ = nullptr;
  int64_t group_size_ = 0;  // without its padding
  Range depth_;
};

}  // namespace tarry::cpu::gemm
