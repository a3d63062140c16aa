// The macro-kernel multiplies a block of A by a block of B, a tile at a time. Here K counts the
// padding of each group, and a range of it is whole groups unless there is only one.
#pragma once

#include "cpu/ops/gemm/plan.h"

namespace tarry::cpu::gemm {

// Rows of A, in the form that the kernels read. The members are those of TileCall.
struct ABlock {
  const std::byte* data = nullptr;
  int64_t row = 0;
  int64_t step = 0;
  bool is_only_row = false;     // of the whole GEMM
  bool is_from_memory = false;  // and so worth prefetching
  const int64_t* row_offsets = nullptr;
  const int64_t* k_offsets = nullptr;
  const int32_t* group_sums = nullptr;
  const int32_t* zeros = nullptr;
  int64_t padding = 0;  // how many elements pad each group

  template <class T>
  static ABlock of(Matrix<const T> x) {
    return {as_bytes(x).data, as_bytes(x).row, x.column * int64_t{sizeof(T)}};
  }
};

// Consecutive panels.
struct BBlock {
  const std::byte* data = nullptr;
  const PanelFormat* format = nullptr;
  int64_t columns = 0;
  bool zeros_are_added = false;
  int64_t first_k = 0;               // the panels lack the elements before this
  std::byte* column_sums = nullptr;  // room for those of TileCall

  int64_t panels() const { return columns <= format->width ? 1 : ceil_div(columns, format->width); }
  // The members of a call that describe B.
  TileCall call_for(Range k) const;
};

// Deals out memory that will soon be read, for the tiles to prefetch as they go. That memory is
// evenly spaced pieces, such as the same range of K in some panels.
class PrefetchStream {
 public:
  PrefetchStream() = default;
  // The memory is spread over this many steps of the kernels.
  PrefetchStream(const std::byte* start, int64_t piece_bytes, int64_t pieces, int64_t stride,
                 int64_t steps)
      : piece_(start),
        piece_bytes_(piece_bytes),
        stride_(stride),
        bytes_per_step_(ceil_div(piece_bytes * pieces, std::max<int64_t>(steps, 1))) {}

  // Whether the share of this many steps is contiguous.
  bool can_deal(int64_t steps) const {
    return stride_ == piece_bytes_ || done_ + bytes_per_step_ * steps <= piece_bytes_;
  }
  // Gives a call of this many steps its share.
  void deal(TileCall& call, int64_t steps) {
    call.prefetch = piece_ != nullptr ? piece_ + done_ : call.elements;
    call.prefetch_bytes = bytes_per_step_;
    for (done_ += bytes_per_step_ * steps; done_ >= piece_bytes_; done_ -= piece_bytes_)
      piece_ += stride_;
  }

 private:
  const std::byte* piece_ = nullptr;
  int64_t piece_bytes_ = 1;
  int64_t stride_ = 0;
  int64_t bytes_per_step_ = 0;
  int64_t done_ = 0;
};

// How many steps the kernels take for a block of these sizes.
int64_t step_count(const KernelDescriptor& kernel, int64_t rows, int64_t panels, int64_t k);

// The K that a tile sums at once, for a block of `k`. The tile's rows of A then stay in L1.
int64_t tile_k(const KernelDescriptor& kernel, const PanelFormat& format, int64_t k);

struct BlockMatmul {
  Range rows;  // of the ABlock
  Range k;     // of the BBlock. The ABlock starts at its first.
  // Its first row is that of `rows`. It needs room for whole tiles, unless the kernel takes any
  // shape.
  ByteMatrix<std::byte> c;
  bool accumulates = false;
  int64_t k_per_tile = 0;  // if 0, `tile_k` chooses it
  // If set, A is the only row of its GEMM, and B is packed and in memory. See TileCall.
  std::optional<int64_t> stream_distance;
};

// The thread must hold a TileScope.
void multiply_block(const MicroKernels& kernels, const ABlock& a, const BBlock& b,
                    const BlockMatmul& matmul, PrefetchStream* prefetch = nullptr);

}  // namespace tarry::cpu::gemm
