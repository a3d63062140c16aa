// An implicit GEMM is a matrix product whose matrices are never built. Its rows, columns and depth
// each stand for several strided dimensions of an array: in a convolution, a row is a position in
// the batch of images, and a step of depth is an input channel and a tap.
#pragma once

#include "cpu/ops/matmul/panels.h"
#include "ir/strided.h"

namespace tarry::cpu {

// Some dimensions of an array, which together act as one index. Here a stride may be negative.
using Axes = ir::Strided;

// The offsets in memory of that index's values. They come in evenly spaced stretches, one for each
// pass through the innermost dimension.
class Offsets {
 public:
  explicit Offsets(const Axes& axes) : axes_(ir::coalesce(axes)), size(ir::product(axes.shape)) {
    if (axes_.shape.empty()) axes_ = {{1}, {1}, axes.offset};
    stride = axes_.strides.back();
  }

  // Whether all are one stretch.
  bool is_regular() const { return axes_.shape.size() == 1; }
  int64_t first() const { return axes_.offset; }
  // How much is left of the stretch that holds `start`, before `end`.
  int64_t stretch(int64_t start, int64_t end) const {
    return std::min(end - start, axes_.shape.back() - start % axes_.shape.back());
  }
  int64_t stretch_length() const { return axes_.shape.back(); }

  // Writes `count` offsets, from that of `start` on.
  void list(int64_t start, int64_t count, int64_t* offsets) const {
    for (const int64_t end = start + count; start < end;) {
      int64_t offset = axes_.offset;
      for (int64_t d = std::ssize(axes_.shape), rest = start; d-- > 0; rest /= axes_.shape[d])
        offset += rest % axes_.shape[d] * axes_.strides[d];
      const int64_t length = stretch(start, end);
      for (int64_t i = 0; i < length; ++i) *offsets++ = offset + i * stride;
      start += length;
    }
  }

 private:
  Axes axes_;

 public:
  int64_t size;
  int64_t stride;  // within a stretch
};

// For each group, c[i, j] = the sum over k of x[i, k] * y[j, k].
struct ImplicitGemm {
  // An operand's free index is the one that is not summed: i for x, and j for y.
  struct Operand {
    Axes free;    // where that index goes in the operand
    Axes depth;   // where k does
    Axes result;  // where the free index goes in c
    int64_t group_stride = 0;
  };

  Operand x;
  Operand y;
  int64_t groups = 1;
  int64_t result_group_stride = 0;
};

// `bias` has an element for each j of each group. It and `packed_y` may be null.
template <class T>
void run_implicit_gemm(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c,
                       const BlockKernels<IndexedTileKernels>& kernels, const Threads& threads,
                       runtime::PackedWeights* packed_y);

}  // namespace tarry::cpu
