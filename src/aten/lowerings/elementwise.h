// Elementwise ops, each as one formula. Promotion, broadcasting and the result's strides are
// settled here, by asking ATen.
#pragma once

#include <limits>

#include "aten/record/lowering.h"

namespace tarry::aten {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The arguments of an elementwise call, in the result's memory order.
class Operands {
 public:
  Operands(Call& call, DType dtype, const Dims& shape, const Dims& order)
      : call_(call), dtype_(dtype), shape_(shape), order_(order) {}

  Call& call() const { return call_; }
  // What the op computes in, before 16-bit floats are widened.
  DType dtype() const { return dtype_; }

  // A tensor or number, rounded to `dtype()` and then widened.
  Expr operator[](int i) const { return as(i, dtype_).widen(); }
  // Not rounded first, which is how ATen's kernels take most of their scalar factors.
  Expr unrounded(int i) const { return as(i, math_type(dtype_)); }
  Expr as(int i, DType dtype) const;

 private:
  Call& call_;
  DType dtype_;
  const Dims& shape_;
  const Dims& order_;
};

enum class ComputeIn : uint8_t {
  Result,    // the result's dtype
  Promoted,  // that of the first two arguments together
  First,     // that of the first argument
};

using Formula = std::function<Expr(const Operands&)>;

Rule elementwise(Formula formula, ComputeIn compute_in = ComputeIn::Result);

inline Rule specialising(std::string argument, Rule rule) {
  rule.specialised.push_back(std::move(argument));
  return rule;
}

}  // namespace tarry::aten
