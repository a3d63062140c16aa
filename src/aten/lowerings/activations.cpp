// Activations and their gradients. A backward op takes the incoming gradient first.
#include <cmath>
#include <numbers>

#include "aten/lowerings/elementwise.h"

namespace tarry::aten {
namespace {

using X = const Operands&;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Expr gelu_tanh(const Expr& x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * (x * x * x))); }

Expr gelu(X x) {
  const bool exact = x.call()[1].toStringView() == "none";
  return 0.5 * x[0] * (1 + (exact ? erf(x[0] * kSqrtHalf) : gelu_tanh(x[0])));
}

Expr gelu_backward(X operands) {
  const Expr x = operands[1];
  if (operands.call()[2].toStringView() == "none") {
    const Expr density = kSqrtTwoOverPi / 2 * exp(x * x * -0.5);
    return operands[0] * fma(x, density, 0.5 * (1 + erf(x * kSqrtHalf)));
  }
  const Expr t = gelu_tanh(x);
  const Expr slope = kSqrtTwoOverPi * (1 + 3 * kGeluCubic * (x * x));
  return operands[0] * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope);
}

Expr silu_backward(X x) {
  const Expr s = sigmoid(x[1]);
  return x[0] * s * (1 + x[1] * (1 - s));
}

Expr softplus(X x) {
  const Expr scaled = x[0] * x.unrounded(1);
  return where(scaled > x.unrounded(2), x[0], log1p(exp(scaled)) / x.unrounded(1));
}

Expr softplus_backward(X x) {
  const Expr scaled = x[1] * x.unrounded(2);
  return where(scaled > x.unrounded(3), x[0], x[0] * exp(scaled) / (exp(scaled) + 1));
}

Expr elu(X x) {
  const Expr scale = x.unrounded(2);
  return where(x[0] > 0, x[0] * scale, expm1(x[0] * x.unrounded(3)) * (x.unrounded(1) * scale));
}

Expr elu_backward(X x) {
  const Expr negative = x.unrounded(1) * x.unrounded(2);
  const Expr slope = x.call()[4].toBool() ? x[5] + negative : negative * exp(x[5] * x.unrounded(3));
  if (x.call()[4].toBool()) x.call().require_not_negative(1);
  return where(x[5] > 0, x[0] * x.unrounded(2), x[0] * x.unrounded(3) * slope);
}

Expr leaky_relu_backward(X x) {
  if (x.call()[3].toBool()) x.call().require_not_negative(2);
  return where(x[1] > 0, x[0], x[0] * x.unrounded(2));
}

Expr relu6_of_shifted(const Expr& x) { return minimum(maximum(x + 3, 0), 6); }

}  // namespace

void add_activations(Rules& rules) {
  rules.add("relu", elementwise([](X x) { return maximum(x[0], 0); }));
  rules.add("threshold",
            elementwise([](X x) { return where(x[0] <= x.unrounded(1), x[2], x[0]); }));
  rules.add("threshold_backward",
            elementwise([](X x) { return where(x[1] <= x.unrounded(2), 0, x[0]); }));
  rules.add("leaky_relu",
            elementwise([](X x) { return where(x[0] > 0, x[0], x[0] * x.unrounded(1)); }));
  rules.add("leaky_relu_backward", elementwise(leaky_relu_backward));
  rules.add("hardtanh", elementwise([](X x) {
              require(is_float(x.dtype()));
              return minimum(maximum(x[0], x[1]), x[2]);
            }));
  rules.add("hardtanh_backward", elementwise([](X x) {
              return where((x[1] > x.unrounded(2)) & (x[1] < x.unrounded(3)), x[0], 0);
            }));
  rules.add("hardsigmoid", elementwise([](X x) { return relu6_of_shifted(x[0]) / 6; }));
  rules.add("hardswish", elementwise([](X x) { return x[0] * relu6_of_shifted(x[0]) / 6; }));
  rules.add("sigmoid", elementwise([](X x) { return sigmoid(x[0]); }));
  rules.add("sigmoid_backward", elementwise([](X x) { return x[0] * (1 - x[1]) * x[1]; }));
  rules.add("tanh_backward",
            elementwise([](X x) { return x[0] * fma(-x[1], x[1], x[1].constant(1)); }));
  for (const char* name : {"hardshrink_backward", "softshrink_backward"}) {
    rules.add(name, elementwise([](X x) { return where(abs(x[1]) <= x[2], 0, x[0]); }));
  }
  rules.add("hardshrink", elementwise([](X x) { return where(abs(x[0]) <= x[1], 0, x[0]); }));
  rules.add("softshrink", elementwise([](X x) {
              x.call().require_not_negative(1);
              return where(x[0] > x[1], x[0] - x[1], where(x[0] < -x[1], x[0] + x[1], x[0] * 0));
            }));
  rules.add("logit", elementwise([](X x) {
              require(!is_half(x.dtype()));
              Expr p = x[0];
              if (x.call().has(1)) {
                x.call().require_not_negative(1);
                p = where(p < x[1], x[1], minimum(p, 1 - x[1]));
              }
              return log(p / (1 - p));
            }));
  rules.add("logit_backward", elementwise([](X x) {
              const Expr slope = x[0] / (x[1] * (1 - x[1]));
              if (!x.call().has(2)) return where((x[1] < 0) | (x[1] > 1), std::nan(""), slope);
              x.call().require_not_negative(2);
              return where((x[1] < x[2]) | (x[1] > 1 - x[2]), 0, slope);
            }));
  rules.add("gelu", elementwise(gelu));
  rules.add("gelu_backward", elementwise(gelu_backward));
  rules.add("silu", elementwise([](X x) { return x[0] / (1 + exp(-x[0])); }));
  rules.add("silu_backward", elementwise(silu_backward));
  rules.add("softplus", elementwise(softplus));
  rules.add("softplus_backward", elementwise(softplus_backward));
  rules.add("elu", elementwise(elu));
  rules.add("elu_backward", elementwise(elu_backward));
  rules.add("native_dropout_backward",
            elementwise([](X x) { return x[0] * x[1] * x.unrounded(2); }));
}

}  // namespace tarry::aten
