// A batch of products: result = a @ b + bias. If `b` is integers, it stands for
// (b - zeros) * scales, and if `a` is, for (a - row_zeros) * row_scales.
#pragma once

#include <optional>
#include <span>

#include "cpu/ops/gemm/source.h"

namespace tarry::cpu::gemm {

// Of an array that has an element, or a contiguous row, for each row of the result.
struct RowStrides {
  int64_t batch = 0;
  int64_t row = 0;

  int64_t at(int64_t product, int64_t i) const { return product * batch + i * row; }
};

// All that is known before a run.
struct Problem {
  int64_t rows() const { return a.lines.size; }
  int64_t columns() const { return b.lines.size; }
  int64_t depth() const { return a.depth.size; }
  int64_t groups() const { return scales ? scales->depth.size : zeros ? zeros->depth.size : 1; }

  int64_t batch;
  Source a;
  Source b;
  Source result;  // its lines are rows, and its depth is the columns
  RowStrides bias;
  // Their lines are those of `b`, and their depth is the groups.
  std::optional<Source> scales;
  std::optional<Source> zeros;
  bool zeros_are_added = false;  // then `b` stands for b * scales + zeros, and `a` is floats
  bool a_is_zero = false;
  RowStrides row_scales;
  RowStrides row_zeros;
  bool row_zeros_are_signed = false;
};

// Those that a problem lacks are null.
struct Addresses {
  const std::byte* a = nullptr;
  std::span<std::byte* const> weights;  // `b`, and then whichever of the scales and zeros exist
  std::byte* result = nullptr;
  const std::byte* bias = nullptr;
  const float* row_scales = nullptr;
  const uint8_t* row_zeros = nullptr;
};

}  // namespace tarry::cpu::gemm
