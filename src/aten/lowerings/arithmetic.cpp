// Arithmetic and the elementary functions.
#include <cmath>

#include "aten/lowerings/elementwise.h"

namespace tarry::aten {
namespace {

using X = const Operands&;

constexpr int kLargestIntegerPower = 64;

// For halves, ATen keeps a one-element factor or divisor at float precision.
Expr factor(X x) { return x.call().meta(1).numel() == 1 ? x.unrounded(1) : x[1]; }

Expr add(X x) {
  if (x.dtype() == DType::Bool) return x[0] | (x[1] & x[2]);
  return fma(x[1], x[2], x[0]);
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

}  // namespace

void add_arithmetic(Rules& rules) {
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
  rules.add("add.Tensor", elementwise(add));
  rules.add("sub.Tensor", elementwise([](X x) { return fma(x[1], -x[2], x[0]); }));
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
