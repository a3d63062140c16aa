// Pointwise primitives and reductions.
//
// XLA rewrites floats as if they were reals: it drops `+ 0`, divides by multiplying with a
// reciprocal, cancels log(exp(x)) and skips a rounding between two casts. Options would switch only
// some of that off, and none for exported text. So the operands that it looks for are hidden, in
// ways that still fuse.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "hlo/primitives.h"

namespace tarry::hlo {
namespace {

using ir::Prim;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

bool comes_from(const Array& x, std::initializer_list<std::string_view> names) {
  const Instruction& source = x.writer().producer(x);
  if (source.op == Op::Reshape || source.op == Op::Transpose || source.op == Op::Broadcast)
    return comes_from({x.writer(), source.operands[0]}, names);
  return source.op == Op::Elementwise && std::ranges::find(names, source.word) != names.end();
}

// The same value, from an operation that no rewrite matches.
Array opaque(const Array& x) { return where(isnan(x), kNan, x); }

Array opaque_if(const Array& x, std::initializer_list<std::string_view> names) {
  return comes_from(x, names) ? opaque(x) : x;
}

// Depending on the dividend keeps the divisor from being a broadcast.
Array divide(const Array& a, const Array& b) {
  return opaque_if(a, {"divide"}) / where(isnan(a), a, b);
}

// XLA's own rounding would flush subnormal numbers, and a barrier would stop fusion. So the result
// passes through integers, where one NaN is replaced by another.
Array round_to_half(const Array& x) {
  const Array bits = x.to(Element::F16).bitcast({Element::S16, x.dims()});
  return where(eq(bits, 0x7fff), 0x7e00, bits).bitcast({Element::F16, x.dims()});
}

Array convert(const Array& x, Element to) {
  const Element from = x.element();
  const auto is_half = [](Element e) { return e == Element::F16 || e == Element::BF16; };
  if (from == to) return x;
  if (is_half(from) && to != Element::F32) return convert(convert(x, Element::F32), to);
  if (is_half(to) && from != Element::F32) return convert(convert(x, Element::F32), to);
  if (to == Element::Pred) return compare("NE", x, x.constant(0));
  if (to == Element::BF16) return x.apply(Op::RoundToBfloat, x.shape()).to(to);
  if (to == Element::F16) return round_to_half(x);
  if (!is_float(from)) return x.to(to);
  if (is_float(to)) return opaque_if(x, {"convert"}).to(to);
  // XLA saturates, where eager wraps small types by way of a larger one.
  return x.to(to == Element::S64 || to == Element::U8 ? Element::S64 : Element::S32).to(to);
}

Array polynomial(const Array& x, std::initializer_list<double> coefficients) {
  Array y;
  for (double c : coefficients) y = y ? y * x + c : x.constant(c);
  return y;
}

// The fits of cpu/codegen/emit_math.cpp.
Array erf_of_floats(const Array& x) {
  const Array a = abs(x);
  const Array near =
      x + x * polynomial(x * x, {7.88912294e-05, -0.000802084222, 0.00518953567, -0.0268544443,
                                 0.112836003, -0.37612626, 0.128379166});
  const Array far =
      1 - exp(polynomial(where(a > 4, 4, a),
                         {-2.16867629e-05, 0.000441335287, -0.00420455635, 0.0252082404,
                          -0.108418554, -0.633219898, -1.12957835, 0.000188037055}));
  return where(a < 1, near, where(x < 0, -far, far));
}

// A series of positive terms near zero, and erfc's continued fraction beyond (DLMF 7.6.2, 7.9.1).
Array erf_of_doubles(const Array& x) {
  constexpr int kSeriesTerms = 40;
  constexpr int kFractionDepth = 36;
  const Array a = where(abs(x) > 6, 6, abs(x));
  const Array square = a * a;
  const Array density = exp(-square) * std::numbers::inv_sqrtpi;
  Array series = x.constant(1);
  for (int n = kSeriesTerms; n > 0; --n) series = 1 + series * square * (2.0 / (2 * n + 1));
  Array numerator = a;
  Array denominator = x.constant(1);
  for (int n = kFractionDepth; n > 0; --n)
    denominator = std::exchange(numerator, a * numerator + n / 2.0 * denominator);
  const Array far = 1 - density * denominator / numerator;
  return where(a < 2.5, 2 * density * series * x, where(x < 0, -far, far));
}

// Exact at the powers of the base, since programs take the floor of it.
Array logarithm(const Array& x, double base) {
  const Array y = log(opaque(x)) * (1 / std::log(base));
  const Array whole = elementwise("round_nearest_even", {y});
  return where(eq(elementwise("power", {x.constant(base), whole}), x), whole, y);
}

Array hyperbolic(Prim prim, const Array& x) {
  // Squaring last keeps the result finite for as long as it can be.
  const Array root = opaque(exp(abs(x) * 0.5));
  const Array half = opaque(root * 0.5) * root;
  if (prim == Prim::Cosh) return half + 0.25 / half;
  const Array grown = elementwise("exponential_minus_one", {x});
  const Array far = half - 0.25 / half;
  return where(abs(x) < 1, 0.5 * (grown + grown / (grown + 1)), where(x < 0, -far, far));
}

Array atan2(const Array& y, const Array& x) { return elementwise("atan2", {y, x}); }

Array of_floats(Prim prim, const Arrays& operands) {
  const Array& a = operands[0];
  const Array& b = operands.back();
  const auto plain = [&](std::string_view name) { return elementwise(name, operands); };
  switch (prim) {
    case Prim::Floor: return plain("floor");
    case Prim::Ceil: return plain("ceil");
    case Prim::Trunc: return where(a < 0, plain("ceil"), plain("floor"));
    case Prim::Round: return plain("round_nearest_even");
    case Prim::Sqrt: return sqrt(opaque_if(a, {"multiply"}));
    case Prim::Exp: return exp(a);
    case Prim::Log: return log(opaque_if(a, {"exponential", "power", "sqrt"}));
    case Prim::Tanh: return plain("tanh");
    case Prim::Erf: return a.element() == Element::F32 ? erf_of_floats(a) : erf_of_doubles(a);
    case Prim::Sin: return plain("sine");
    case Prim::Cos: return plain("cosine");
    case Prim::Expm1: return plain("exponential_minus_one");
    case Prim::Log1p: return plain("log_plus_one");
    case Prim::Log2: return logarithm(a, 2);
    case Prim::Log10: return logarithm(a, 10);
    case Prim::Tan: return plain("tan");
    case Prim::Asin: return atan2(a, sqrt((1 - a) * (1 + a)));
    case Prim::Acos: return atan2(sqrt((1 - a) * (1 + a)), a);
    case Prim::Atan: return atan2(a, a.constant(1));
    case Prim::Sinh:
    case Prim::Cosh: return hyperbolic(prim, a);
    case Prim::Mul: return opaque_if(a, {"exponential"}) * b;
    case Prim::Div: return divide(a, b);
    case Prim::Pow: return elementwise("power", {opaque_if(a, {"exponential", "power"}), b});
    case Prim::Atan2: return atan2(a, b);
    // Of two zeros these keep the first, as eager does.
    case Prim::Max: return where((b > a) | isnan(b), b, a);
    case Prim::Min: return where((b < a) | isnan(b), b, a);
    case Prim::Fma: return opaque_if(a, {"exponential"}) * operands[1] + b;
    default: return {};
  }
}

}  // namespace

std::string_view name_of(Prim prim, Element element) {
  switch (prim) {
    case Prim::Neg: return "negate";
    case Prim::Sub: return "subtract";
    case Prim::Mul: return "multiply";
    case Prim::Div: return "divide";
    case Prim::Rem: return "remainder";
    case Prim::Max: return element == Element::Pred ? "or" : "maximum";
    case Prim::Min: return element == Element::Pred ? "and" : "minimum";
    default: return info(prim).name;
  }
}

Array pointwise(Prim prim, const Shape& result, const Arrays& operands) {
  const Array& a = operands[0];
  switch (prim) {
    case Prim::Convert: return convert(a, result.element);
    case Prim::Eq: return compare("EQ", a, operands[1]);
    case Prim::Ne: return compare("NE", a, operands[1]);
    case Prim::Lt: return compare("LT", a, operands[1]);
    case Prim::Le: return compare("LE", a, operands[1]);
    default: break;
  }
  if (prim == Prim::Abs && a.element() == Element::U8) return a;
  const Array special = is_float(a.element()) ? of_floats(prim, operands) : Array();
  return special ? special : elementwise(name_of(prim, a.element()), operands);
}

Array reduction(Prim prim, const Array& x, const Dims& dims) {
  Array identity = x.constant(prim == Prim::ReduceProd ? 1 : 0);
  if (const bool max = prim == Prim::ReduceMax; max || prim == Prim::ReduceMin) {
    const auto dtype = static_cast<ir::DType>(x.element());
    identity = is_float(x.element())
                   ? x.constant(max ? -kInfinity : kInfinity)
                   : x.writer().integer(x.element(), max ? lowest(dtype) : highest(dtype));
  }
  return reduce(name_of(ir::combiner(prim), x.element()), x, identity, dims);
}

}  // namespace tarry::hlo
