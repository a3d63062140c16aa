// Arithmetic and the elementary functions.
#include <torch/csrc/autograd/graph_task.h>

#include <cmath>
#include <numbers>

#include "aten/lowerings/elementwise.h"

namespace tarry::aten {
namespace {

using X = const Operands&;

constexpr int kLargestIntegerPower = 64;

// For 16-bit floats, ATen keeps a one-element factor or divisor at float precision.
Expr factor(X x) { return x.call().meta(1).numel() == 1 ? x.unrounded(1) : x[1]; }

Expr add(X x) {
  const bool has_factor = x.call().is_scalar(2);
  if (x.dtype() == DType::Bool) return x[0] | (has_factor ? x[1] & x[2] : x[1]);
  return has_factor ? fma(x[1], x[2], x[0]) : x[0] + x[1];
}

Expr checked_divisor(X x) {
  Expr b = x[1];
  if (is_float(x.dtype())) return b;
  x.call().is_scalar(1) ? x.call().require_nonzero(1, x.dtype()) : check_all(ne(b, 0));
  return b;
}

// Whether truncating division went the other way from flooring.
Expr rounded_up(const Expr& remainder, const Expr& b) {
  return ne(remainder, 0) & ne(remainder < 0, b < 0);
}

Expr remainder(X x) {
  const Expr b = checked_divisor(x);
  const Expr r = x[0] % b;
  return where(rounded_up(r, b), r + b, r);
}

Expr floor_divide(X x) {
  require(!is_half(x.dtype()));
  const Expr a = x[0];
  const Expr b = checked_divisor(x);
  const Expr r = a % b;
  const Expr correction = rounded_up(r, b).to(a.dtype());
  if (!is_float(x.dtype())) return a / b - correction;
  // Python's rule: divide what is exactly divisible, so that the quotient agrees with `remainder`.
  const Expr quotient = (a - r) / b - correction;
  const Expr below = floor(quotient);
  const Expr nearest = where(quotient - below > 0.5, below + 1, below);
  return where(eq(b, 0), a / b, where(eq(quotient, 0), a / b * 0, nearest));
}

Expr divide(X x) {
  if (!x.call().has(2)) return x[0] / factor(x);
  if (x.call()[2].toStringView() == "floor") return floor_divide(x);
  require(!is_half(x.dtype()));
  const Expr quotient = x[0] / checked_divisor(x);
  return is_float(x.dtype()) ? trunc(quotient) : quotient;
}

Expr integer_power(const Expr& base, int exponent) {
  if (exponent == 0) return base.constant(1);
  const Expr half = integer_power(base, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * base;
}

Expr power(X x) {
  const Expr a = x[0];
  const double e = x.call()[1].toScalar().toDouble();
  const int largest = is_float(x.dtype()) ? 3 : kLargestIntegerPower;
  if (e >= 0 && e <= largest && e == std::floor(e)) return integer_power(a, static_cast<int>(e));
  require(x.dtype() == DType::F32 || x.dtype() == DType::F64 || e == 0.5 || e == -0.5 || e == -1);
  if (e == 0.5) return sqrt(a);
  if (e == -0.5) return 1 / sqrt(a);
  if (e == -1) return 1 / a;
  return e == -2 ? 1 / (a * a) : pow(a, e);
}

// From the nearer end, so that weights of 0 and 1 give the ends exactly.
Expr lerp(X x) {
  const Expr weight = x.unrounded(2);
  const Expr small = abs(weight) < 0.5;
  return fma(where(small, weight, weight - 1), x[1] - x[0], where(small, x[0], x[1]));
}

Expr sign(X x) { return (x[0] > 0).to(x[0].dtype()) - (x[0] < 0).to(x[0].dtype()); }

// Past this, 1 is lost beside a square, and the square may overflow.
constexpr double kHuge = 0x1p28;

Expr asinh(X x) {
  const Expr a = abs(x[0]);
  const Expr y =
      where(a > kHuge, log(a) + std::numbers::ln2, log1p(a + a * a / (1 + sqrt(1 + a * a))));
  return where(eq(a, 0), x[0], where(x[0] < 0, -y, y));
}

Expr acosh(X x) {
  const Expr t = x[0] - 1;
  return where(x[0] > kHuge, log(x[0]) + std::numbers::ln2, log1p(t + sqrt(t) * sqrt(t + 2)));
}

Expr hypot(X x) {
  const Expr large = maximum(abs(x[0]), abs(x[1]));
  const Expr ratio = minimum(abs(x[0]), abs(x[1])) / large;
  const Expr infinite = eq(abs(x[0]), kInfinity) | eq(abs(x[1]), kInfinity);
  return where(infinite, kInfinity, where(eq(large, 0), large, large * sqrt(1 + ratio * ratio)));
}

// By a constant, as a product or a floored quotient.
Expr shifted(X x, bool left) {
  const int64_t places = x.call()[1].toInt();
  require(is_integer(x.dtype()) && places >= 0 && places < 8 * size_of(x.dtype()) - 1);
  const Expr factor(x.call().builder(),
                    x.call().builder().integer(x.dtype(), int64_t{1} << places));
  return left ? x[0] * factor : (x[0] - (x[0] & (factor - 1))) / factor;
}

Expr sign_bit(const Expr& x) {
  if (!is_float(x.dtype())) return x.to(DType::I64) < 0;
  const DType bits = x.dtype() == DType::F32 ? DType::I32 : DType::I64;
  return apply(Prim::Bitcast, {x}, {{bits, x.shape()}})[0] < 0;
}

Expr nan_to_num(X x) {
  require(x.dtype() == DType::F32 || x.dtype() == DType::F64);
  const double most = x.dtype() == DType::F32 ? std::numeric_limits<float>::max()
                                              : std::numeric_limits<double>::max();
  const auto given = [&](int i, double otherwise) {
    return x.call().has(i) ? x[i] : x[0].constant(otherwise);
  };
  return where(isnan(x[0]), given(1, 0),
               where(eq(x[0], kInfinity), given(2, most),
                     where(eq(x[0], -kInfinity), given(3, -most), x[0])));
}

}  // namespace

void add_arithmetic(Rules& rules) {
  rules.add("asinh", elementwise(asinh));
  rules.add("acosh", elementwise(acosh));
  rules.add("atanh", elementwise([](X x) { return 0.5 * (log1p(x[0]) - log1p(-x[0])); }));
  rules.add("exp2", elementwise([](X x) { return pow(2, x[0]); }));
  rules.add("__lshift__.Scalar",
            specialising("other", elementwise([](X x) { return shifted(x, true); })));
  rules.add("__rshift__.Scalar",
            specialising("other", elementwise([](X x) { return shifted(x, false); })));
  rules.add("angle", elementwise([](X x) {
              return where(isnan(x[0]), x[0], where(x[0] < 0, x[0].constant(std::numbers::pi), 0));
            }));
  rules.add("hypot", elementwise(hypot));
  rules.add("nan_to_num", elementwise(nan_to_num));
  rules.add("signbit", elementwise([](X x) { return sign_bit(x[0]); }, ComputeIn::First));
  rules.add("copysign.Tensor",
            elementwise([](X x) { return where(sign_bit(x[1]), -abs(x[0]), abs(x[0])); }));
  for (Prim prim : {Prim::Neg, Prim::Abs, Prim::Sqrt, Prim::Exp, Prim::Log, Prim::Tanh, Prim::Erf,
                    Prim::Sin, Prim::Cos, Prim::Expm1, Prim::Log1p, Prim::Log2, Prim::Log10,
                    Prim::Tan, Prim::Asin, Prim::Acos, Prim::Atan, Prim::Sinh, Prim::Cosh}) {
    rules.add(std::string(info(prim).name),
              elementwise([prim](X x) { return apply(prim, {x[0]}); }));
  }
  for (Prim prim : {Prim::Floor, Prim::Ceil, Prim::Trunc, Prim::Round}) {
    rules.add(std::string(info(prim).name), elementwise([prim](X x) {
                return is_float(x.dtype()) ? apply(prim, {x[0]}) : x[0];
              }));
  }
  // A sum of gradients, or a zero point, is recognised only if it has no factor.
  Rule sum = elementwise(add);
  sum.drops_unit_alpha = [](std::span<const c10::IValue>) {
    return torch::autograd::get_current_graph_task_id() >= 0;
  };
  rules.add("add.Tensor", std::move(sum));
  Rule subtract =
      elementwise([](X x) { return x.call().is_scalar(2) ? fma(x[1], -x[2], x[0]) : x[0] - x[1]; });
  subtract.drops_unit_alpha = [](std::span<const c10::IValue> given) {
    return given[1].toTensor().numel() < given[0].toTensor().numel();
  };
  rules.add("sub.Tensor", std::move(subtract));
  rules.add("rsub.Tensor", elementwise([](X x) { return fma(x[0], -x[2], x[1]); }));
  rules.add("mul.Tensor", elementwise([](X x) {
              return x.dtype() == DType::Bool ? x[0] & x[1] : x[0] * factor(x);
            }));
  rules.add("div.Tensor", elementwise([](X x) { return x[0] / factor(x); }));
  rules.add("div.Tensor_mode", elementwise(divide));
  rules.add("floor_divide", elementwise(floor_divide));
  rules.add("remainder.Tensor", elementwise(remainder));
  rules.add("fmod.Tensor", elementwise([](X x) { return x[0] % checked_divisor(x); }));
  rules.add("reciprocal", elementwise([](X x) { return 1 / x[0]; }));
  rules.add("rsqrt", elementwise([](X x) { return 1 / sqrt(x[0]); }));
  rules.add("frac", elementwise([](X x) { return x[0] - trunc(x[0]); }));
  rules.add("sign", elementwise(sign));
  rules.add("sgn", elementwise(sign));
  rules.add("pow.Tensor_Scalar", specialising("exponent", elementwise(power)));
  for (const char* name : {"pow.Tensor_Tensor", "pow.Scalar"}) {
    rules.add(name, elementwise([](X x) { return pow(x[0], x[1]); }));
  }
  rules.add("atan2", elementwise([](X x) { return apply(Prim::Atan2, {x[0], x[1]}); }));
  rules.add("lerp.Scalar", elementwise(lerp));
  rules.add("lerp.Tensor", elementwise(lerp));
  rules.add("addcmul", elementwise([](X x) { return fma(x.unrounded(3) * x[1], x[2], x[0]); }));
  rules.add("addcdiv", elementwise([](X x) { return x[0] + x.unrounded(3) * x[1] / x[2]; }));
}

}  // namespace tarry::aten
