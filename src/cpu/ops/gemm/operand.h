// The matrices of a GEMM, as they lie in memory. A row index or a column index may stand for
// several strided dimensions of an array: in a convolution, M is the positions in a batch of
// images, and K is a window.
#pragma once

#include <algorithm>

#include "ir/strided.h"

namespace tarry::cpu {

// Some dimensions of an array, which together act as one index. Here a stride may be negative.
using Axes = ir::Strided;

// The offsets in memory of the values of such an index. They come in evenly spaced stretches, one
// for each pass through the innermost dimension.
class Offsets {
 public:
  explicit Offsets(const Axes& axes) : axes_(ir::coalesce(axes)), size(ir::product(axes.shape)) {
    if (axes_.shape.empty()) axes_ = {{1}, {1}, axes.offset};
    stride = axes_.strides.back();
  }
  Offsets(int64_t extent, int64_t step)
      : axes_{{extent}, {extent == 1 ? 1 : step}}, size(extent), stride(axes_.strides[0]) {}

  const Axes& axes() const { return axes_; }
  // Whether the offsets are all one stretch.
  bool is_regular() const { return axes_.shape.size() == 1; }
  int64_t first() const { return axes_.offset; }
  // How much is left of the stretch that holds `start`, before `end`.
  int64_t stretch(int64_t start, int64_t end) const {
    if (is_regular()) return end - start;
    return std::min(end - start, axes_.shape.back() - start % axes_.shape.back());
  }
  int64_t stretch_length() const { return axes_.shape.back(); }

  int64_t at(int64_t index) const {
    int64_t offset = axes_.offset;
    for (size_t d = axes_.shape.size() - 1; d > 0; index /= axes_.shape[d--])
      offset += index % axes_.shape[d] * axes_.strides[d];
    return offset + index * axes_.strides[0];
  }

  // Writes `count` offsets, from that of `start` on.
  void list(int64_t start, int64_t count, int64_t* offsets) const {
    for (const int64_t end = start + count; start < end;) {
      const int64_t offset = at(start);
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

namespace gemm {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool operator==(const Range&) const = default;
};

// One matrix for each GEMM of a batch. Offsets and strides are in elements.
struct Operand {
  ir::DType dtype;
  Offsets rows;
  Offsets columns;
  int64_t batch_stride = 0;

  bool is_regular() const { return rows.is_regular() && columns.is_regular(); }
  Operand transposed() const { return {dtype, columns, rows, batch_stride}; }
  template <class Byte>
  Byte* at(Byte* data, int64_t row, int64_t column) const {
    return data + (rows.at(row) + columns.at(column)) * size_of(dtype);
  }
  template <class Byte>
  Byte* of_batch(Byte* data, int64_t index) const {
    return data ? data + index * batch_stride * size_of(dtype) : data;
  }
};

}  // namespace gemm
}  // namespace tarry::cpu
