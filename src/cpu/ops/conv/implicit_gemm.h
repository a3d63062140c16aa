// A matrix product whose rows, columns and depth each run over several strided dimensions, as a
// convolution's do. It never builds the matrices: tiles index one, and the other is packed in
// blocks.
#pragma once

#include "cpu/ops/matmul/panels.h"
#include "ir/strided.h"

namespace tarry::cpu {

// The positions of some dimensions, in order. Here a stride may be negative.
using Axes = ir::Strided;

// A walk in as few dimensions as it takes.
class Offsets {
 public:
  explicit Offsets(const Axes& walk) : walk_(ir::coalesce(walk)), size(ir::product(walk.shape)) {
    if (walk_.shape.empty()) walk_ = {{1}, {1}, walk.offset};
    step = walk_.strides.back();
  }

  bool is_regular() const { return walk_.shape.size() == 1; }
  int64_t first() const { return walk_.offset; }
  // How many from `start` on are `step` apart, up to `end`.
  int64_t run(int64_t start, int64_t end) const {
    return std::min(end - start, walk_.shape.back() - start % walk_.shape.back());
  }

  void list(int64_t start, int64_t count, int64_t* positions) const {
    for (const int64_t end = start + count; start < end;) {
      int64_t position = walk_.offset;
      for (int64_t d = std::ssize(walk_.shape), rest = start; d-- > 0; rest /= walk_.shape[d])
        position += rest % walk_.shape[d] * walk_.strides[d];
      const int64_t length = run(start, end);
      for (int64_t i = 0; i < length; ++i) *positions++ = position + i * step;
      start += length;
    }
  }

 private:
  Axes walk_;

 public:
  int64_t size;
  int64_t step;
};

// c[i, j] = the sum over k of x[i, k] * y[j, k], for each group.
struct ImplicitGemm {
  struct Side {
    Axes own;     // i in x, or j in y
    Axes depth;   // k
    Axes result;  // the same index in c
    int64_t group = 0;
  };

  Side x;
  Side y;
  int64_t groups = 1;
  int64_t result_group = 0;
};

// `bias`, if any, has an element for each j of each group. `packed_y` may be null.
template <class T>
void contract(const ImplicitGemm& shape, const T* x, const T* y, const T* bias, T* c,
              const BlockKernels<IndexedTileKernels>& kernels, const Threads& threads,
              runtime::PackedWeights* packed_y);

}  // namespace tarry::cpu
