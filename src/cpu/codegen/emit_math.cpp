// Transcendental functions and random numbers.
//
// The six functions that models spend their time in (exp, log, tanh, erf, sin and cos) are written
// out for float32, so that they fuse without a call. Each reduces its argument to a short interval
// and applies a polynomial there. The coefficients are weighted minimax fits, or a Taylor series
// for the sine, highest degree first. All other functions and types call SLEEF or libm.
#include <algorithm>
#include <initializer_list>
#include <limits>
#include <numbers>

#include "cpu/codegen/emit.h"
#include "ir/philox.h"

namespace tarry::cpu {
namespace {

using ir::Prim;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// ln 2 and pi in two parts each, the first of which is exact in the type that uses it.
constexpr double kLn2High = 0.693359375;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;
constexpr double kPiLow = 1.2246467991473532e-16;
constexpr double kSmallQuotient = 0x1p27;
// Adding one of these to a float or a double leaves the nearest integer in its low bits.
constexpr double kRounder = 0x1.8p23;
constexpr double kDoubleRounder = 0x1.8p52;
constexpr int64_t kRounderBits = 0x4b400000;
constexpr int64_t kSqrtHalfBits = 0x3f3504f3;
// The layout of a float.
constexpr int64_t kMantissaBits = 23;
constexpr int64_t kExponentBias = 127;
// Beyond these arguments, a float's exp is 0 or infinity, and its tanh and erf are 1.
constexpr double kExpUnderflow = -104;
constexpr double kExpOverflow = 89;
constexpr double kTanhSaturation = 10;
constexpr double kErfSaturation = 4;
// Below these, tanh and erf use a polynomial, where the formula for large arguments would cancel.
constexpr double kTanhPolynomialLimit = 0.625;
constexpr double kErfPolynomialLimit = 1;
// Above this, two doubles of pi no longer reduce an angle exactly enough.
constexpr double kHugeAngle = 0x1p30;

class Math {
 public:
  Math(Writer& w, const Target& target) : w_(w), target_(target) {}

  Reg exp(const Reg& x) {
    // A multiplication that underflows is slow, and masked scores would make many.
    const Reg is_zero = w_.compare("fcmp olt", x, real(kExpUnderflow));
    const auto [fraction, exponent] =
        split_exp(at_most(w_.select(is_zero, real(0), x), kExpOverflow));
    // The power of two is applied in two steps, since on its own it may be subnormal or infinite.
    const Reg half = w_.op("ashr", exponent, i32(1));
    const Reg partly = mul(fraction, power_of_two(half));
    return w_.select(is_zero, real(0), mul(partly, power_of_two(w_.op("sub", exponent, half))));
  }

  // For arguments whose result is a normal number.
  Reg bounded_exp(const Reg& x) {
    const auto [fraction, exponent] = split_exp(x);
    return mul(fraction, power_of_two(exponent));
  }

  Reg log(const Reg& x) {
    // A subnormal is scaled up first, and the exponent corrected afterwards.
    const Reg tiny = w_.compare("fcmp olt", x, real(0x1p-126));
    const Reg bits = w_.cast("bitcast", w_.select(tiny, mul(x, real(0x1p23)), x), "i32");
    // x = 2^e (1 + m), with 1 + m between the square roots of 1/2 and 2.
    const Reg e = w_.op("ashr", w_.op("sub", bits, i32(kSqrtHalfBits)), i32(kMantissaBits));
    const Reg mantissa =
        w_.cast("bitcast", w_.op("sub", bits, w_.op("shl", e, i32(kMantissaBits))), "float");
    const Reg m = w_.op("fsub", mantissa, real(1));
    const Reg bias = w_.select(tiny, i32(kMantissaBits), i32(0));
    const Reg n = w_.cast("sitofp", w_.op("sub", e, bias), "float");
    const Reg p = polynomial(m, {-0.0763631761, 0.127636582, -0.131605014, 0.14201504, -0.166233003,
                                 0.200012356, -0.250008225, 0.333333313, -0.5});
    const Reg square = mul(m, m);
    const Reg small = w_.op("fadd", m, fma(square, p, mul(n, real(kLn2Low))));
    Reg y = fma(n, real(kLn2High), small);
    y = w_.select(w_.compare("fcmp oeq", x, real(kInfinity)), x, y);
    y = w_.select(w_.compare("fcmp oeq", x, real(0)), real(-kInfinity), y);
    return w_.select(w_.compare("fcmp ult", x, real(0)),
                     real(std::numeric_limits<double>::quiet_NaN()), y);
  }

  Reg tanh(const Reg& x) {
    const Reg a = w_.intrinsic("fabs", {x});
    const Reg z = mul(a, a);
    const Reg p =
        polynomial(z, {-0.0057170447, 0.0206505861, -0.0537434965, 0.133314908, -0.333332837});
    const Reg near = fma(mul(a, z), p, a);
    const Reg growth =
        w_.op("fadd", bounded_exp(mul(at_most(a, kTanhSaturation), real(2))), real(1));
    const Reg far = w_.op("fsub", real(1), w_.op("fdiv", real(2), growth));
    return odd(x, w_.compare("fcmp olt", a, real(kTanhPolynomialLimit)), near, far);
  }

  Reg erf(const Reg& x) {
    const Reg a = w_.intrinsic("fabs", {x});
    const Reg p = polynomial(mul(a, a), {7.88912294e-05, -0.000802084222, 0.00518953567,
                                         -0.0268544443, 0.112836003, -0.37612626, 0.128379166});
    const Reg near = fma(a, p, a);
    const Reg log_erfc = polynomial(at_most(a, kErfSaturation),
                                    {-2.16867629e-05, 0.000441335287, -0.00420455635, 0.0252082404,
                                     -0.108418554, -0.633219898, -1.12957835, 0.000188037055});
    const Reg far = w_.op("fsub", real(1), bounded_exp(log_erfc));
    return odd(x, w_.compare("fcmp olt", a, real(kErfPolynomialLimit)), near, far);
  }

  // Subtracts the nearest multiple of pi (for a cosine, an odd multiple of pi / 2), in doubles. The
  // parity of that multiple gives the sign. Huge angles go to the library.
  Reg sine(Prim prim, const Reg& x) {
    const auto f64 = [](double value) { return real(value, "double"); };
    const Reg phase = f64(prim == Prim::Cos ? 0.5 : 0);
    const Reg wide = w_.cast("fpext", x, "double");
    const Reg rounded =
        w_.op("fadd", fma(wide, f64(std::numbers::inv_pi), phase), f64(kDoubleRounder));
    const Reg turns = w_.op("fsub", w_.op("fsub", rounded, f64(kDoubleRounder)), phase);
    const Reg r = fma(turns, f64(-kPiLow), fma(turns, f64(-std::numbers::pi), wide));
    const Reg series =
        polynomial(mul(r, r), {-1 / 1307674368000.0, 1 / 6227020800.0, -1 / 39916800.0,
                               1 / 362880.0, -1 / 5040.0, 1 / 120.0, -1 / 6.0, 1});
    const Reg bits = w_.cast("bitcast", w_.cast("fptrunc", mul(r, series), "float"), "i32");
    const Reg parity = w_.cast("trunc", w_.cast("bitcast", rounded, "i64"), "i32");
    Reg y = w_.cast("bitcast", w_.op("xor", bits, w_.op("shl", parity, i32(31))), "float");
    if (prim == Prim::Sin) y = w_.select(w_.compare("fcmp oeq", x, real(0)), x, y);

    const Writer::Variable result = w_.variable(y);
    const Reg huge = w_.compare("fcmp ogt", w_.intrinsic("fabs", {x}), real(kHugeAngle));
    const Reg any =
        x.lanes == 1 ? huge : emit_horizontal(w_, Prim::ReduceMax, ir::DType::Bool, huge);
    w_.when(any, [&] { w_.set(result, w_.select(huge, library(prim, {x}), y)); });
    return w_.get(result);
  }

  // In doubles, a small quotient's integer part is exact, and so is its product with the divisor.
  Reg remainder(const Reg& a, const Reg& b) {
    const int lanes = std::max(a.lanes, b.lanes);
    const Reg x = w_.cast("fpext", w_.splat(a, lanes), "double");
    const Reg y = w_.cast("fpext", w_.splat(b, lanes), "double");
    const Reg quotient = w_.intrinsic("trunc", {w_.op("fdiv", x, y)});
    const Reg rest = w_.op("fsub", x, mul(quotient, y));
    const Writer::Variable result =
        w_.variable(w_.cast("fptrunc", w_.intrinsic("copysign", {rest, x}), "float"));
    const Reg is_hard = w_.op(
        "or", w_.compare("fcmp uno", rest, rest),
        w_.compare("fcmp ogt", w_.intrinsic("fabs", {quotient}), real(kSmallQuotient, "double")));
    const Reg any =
        lanes == 1 ? is_hard : emit_horizontal(w_, Prim::ReduceMax, ir::DType::Bool, is_hard);
    w_.when(any, [&] { w_.set(result, library(Prim::Rem, {a, b})); });
    return w_.get(result);
  }

  // Calls SLEEF on vectors of the native width, splitting wider ones. Anything else goes to libm a
  // lane at a time.
  Reg library(Prim prim, std::vector<Reg> operands) {
    const int lanes = std::ranges::max(operands, {}, &Reg::lanes).lanes;
    for (Reg& operand : operands) operand = w_.splat(operand, lanes);
    const Reg like = operands[0];
    const bool single = like.element == "float";
    const std::string_view name = prim == Prim::Rem ? "fmod" : info(prim).name;
    const int native = target_.vector_bytes / (single ? 4 : 8);
    const auto on_parts = [&](const auto& part_of) {
      std::vector<Reg> parts;
      parts.reserve(operands.size());
      for (const Reg& operand : operands) parts.push_back(part_of(operand));
      return library(prim, parts);
    };
    if (lanes == 1) return w_.call(concat(name, single ? "f" : ""), like, operands);
    if (target_.has_sleef && lanes == native && prim != Prim::Rem) {
      return w_.call(concat("Sleef_", name, single ? 'f' : 'd', lanes, "_u10"), like, operands);
    }
    if (lanes > native) {
      const int half = lanes / 2;
      const Reg low = on_parts([&](const Reg& x) { return w_.shuffle(x, x, 0, half); });
      const Reg high = on_parts([&](const Reg& x) { return w_.shuffle(x, x, half, half); });
      return w_.shuffle(low, high, 0, lanes);
    }
    Reg result = like;
    for (int lane = 0; lane < lanes; ++lane) {
      const Reg y = on_parts([&](const Reg& x) {
        return w_.assign(x.element, 1, "extractelement ", x.typed(), ", i32 ", lane);
      });
      result = w_.assign(like.element, lanes, "insertelement ", result.typed(), ", ", y.typed(),
                         ", i32 ", lane);
    }
    return result;
  }

 private:
  static Reg i32(int64_t value) { return integer(value, "i32"); }
  Reg mul(const Reg& a, const Reg& b) { return w_.op("fmul", a, b); }
  Reg fma(const Reg& a, const Reg& b, const Reg& c) { return w_.intrinsic("fma", {a, b, c}); }

  // min(x, limit), but NaN stays NaN.
  Reg at_most(const Reg& x, double limit) {
    return w_.select(w_.compare("fcmp ogt", x, real(limit)), real(limit), x);
  }

  // An odd function of `x`, from its value at |x| near zero or far from it.
  Reg odd(const Reg& x, const Reg& is_near, const Reg& near, const Reg& far) {
    return w_.intrinsic("copysign", {w_.select(is_near, near, far), x});
  }

  Reg polynomial(const Reg& x, std::initializer_list<double> coefficients) {
    Reg y;
    for (double c : coefficients) y = y ? fma(y, x, real(c, x.element)) : real(c, x.element);
    return y;
  }

  Reg power_of_two(const Reg& exponent) {
    return w_.cast("bitcast",
                   w_.op("shl", w_.op("add", exponent, i32(kExponentBias)), i32(kMantissaBits)),
                   "float");
  }

  // e^x as a float near 1 and an integer power of two.
  std::pair<Reg, Reg> split_exp(const Reg& x) {
    const Reg rounded = fma(x, real(std::numbers::log2e), real(kRounder));
    const Reg n = w_.op("fsub", rounded, real(kRounder));
    const Reg r = fma(n, real(-kLn2Low), fma(n, real(-kLn2High), x));
    const Reg p =
        polynomial(r, {0.00138145592, 0.0083687352, 0.041668389, 0.166665211, 0.49999994, 1, 1});
    return {p, w_.op("sub", w_.cast("bitcast", rounded, "i32"), i32(kRounderBits))};
  }

  Writer& w_;
  const Target& target_;
};

}  // namespace

Reg emit_math(Writer& w, Prim prim, const std::vector<Reg>& operands, const Target& target) {
  Math math(w, target);
  const Reg& x = operands[0];
  if (x.element != "float") return math.library(prim, operands);
  switch (prim) {
    case Prim::Exp: return math.exp(x);
    case Prim::Log: return math.log(x);
    case Prim::Tanh: return math.tanh(x);
    case Prim::Erf: return math.erf(x);
    case Prim::Rem: return math.remainder(x, operands[1]);
    case Prim::Sin:
    case Prim::Cos: return math.sine(prim, x);
    default: return math.library(prim, operands);
  }
}

Reg emit_bounded_exp(Writer& w, const Reg& x, const Target& target) {
  Math math(w, target);
  return x.element == "float" ? math.bounded_exp(x) : math.library(Prim::Exp, {x});
}

// The generator of ir/philox.h, in every lane. Its two 32-bit words are held in 64-bit lanes, where
// one instruction gives their full product.
Reg emit_uniform(Writer& w, ir::DType dtype, const Reg& key, const Reg& counter) {
  namespace philox = ir::philox;
  const auto low = [&](const Reg& x) { return w.op("and", x, integer(0xffffffff)); };
  const auto high = [&](const Reg& x) { return w.op("lshr", x, integer(32)); };
  Reg left = counter;
  Reg right = high(counter);
  for (int64_t round = 0; round < philox::kRounds; ++round) {
    const Reg product = w.op("mul", low(left), integer(philox::kMultiplier));
    const Reg keyed = w.op("xor", right, w.op("add", key, integer(round * philox::kKeyStep)));
    left = w.op("xor", high(product), keyed);
    right = product;
  }
  if (dtype == ir::DType::F32) {
    const Reg bits = w.op("lshr", w.cast("trunc", left, "i32"), integer(8, "i32"));
    return w.op("fmul", w.cast("sitofp", bits, "float"), real(0x1p-24));
  }
  const Reg upper = w.op("shl", left, integer(32));
  const Reg bits = w.op("lshr", w.op("or", upper, low(right)), integer(11));
  return w.op("fmul", w.cast("sitofp", bits, "double"), real(0x1p-53, "double"));
}

}  // namespace tarry::cpu
