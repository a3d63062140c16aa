// A batch of GEMMs: result = A @ B' + bias, where A is M x K and B is N x K, as nn.Linear holds its
// weights. If B is integers, it stands for (B - zeros) * scales, and if A is, for
// (A - row_zeros) * row_scales.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "cpu/ops/gemm/operand.h"

namespace tarry::cpu::gemm {

// Of an array that is indexed like the result, and may be broadcast.
struct Strides {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t column = 0;

  int64_t at(int64_t index, int64_t i, int64_t j = 0) const {
    return index * batch + i * row + j * column;
  }
  Strides transposed() const { return {batch, column, row}; }
};

// All that is known before a run.
struct Problem {
  int64_t m() const { return a.rows.size; }
  int64_t n() const { return b.rows.size; }
  int64_t k() const { return a.columns.size; }
  int64_t groups() const { return scales ? scales->columns.size : zeros ? zeros->columns.size : 1; }
  // result' = B @ A' + bias'. A and B must be floats.
  Problem transposed() const { return {batch, b, a, result.transposed(), bias.transposed()}; }

  int64_t batch;
  Operand a;
  Operand b;
  Operand result;
  Strides bias;  // whose column stride is 0 or 1
  // Each is N x groups. A group is a range of K with one scale.
  std::optional<Operand> scales;
  std::optional<Operand> zeros;
  bool zeros_are_added = false;  // then B stands for B * scales + zeros, and A is floats
  bool a_is_zero = false;
  Strides row_scales;
  Strides row_zeros;
  bool row_zeros_are_signed = false;
};

// An array that the problem lacks has a null address.
struct Addresses {
  std::byte* a = nullptr;
  std::span<std::byte* const> weights;  // B, and then whichever of the scales and zeros exist
  std::byte* result = nullptr;
  const std::byte* bias = nullptr;
  const float* row_scales = nullptr;
  const uint8_t* row_zeros = nullptr;
};

}  // namespace tarry::cpu::gemm
