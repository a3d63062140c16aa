// Arithmetic, comparisons and conversions, each rounding or wrapping as eager PyTorch does.
#include <bit>
#include <limits>

#include "cpu/codegen/emit.h"

namespace tarry::cpu {
namespace {

using ir::DType;
using ir::Prim;

bool is_unsigned(DType dtype) { return dtype == DType::Bool || dtype == DType::U8; }

Reg half_to_float(Writer& w, DType from, const Reg& x) {
  if (from == DType::F16) return w.cast("fpext", w.cast("bitcast", x, "half"), "float");
  return w.cast("bitcast", w.op("shl", w.cast("zext", x, "i32"), integer(16, "i32")), "float");
}

// A bfloat16 is the top of a float, rounded to the nearest and to even on ties. NaN needs a case of
// its own, since rounding could carry it to infinity.
Reg float_to_half(Writer& w, DType to, const Reg& x) {
  if (to == DType::F16) return w.cast("bitcast", w.cast("fptrunc", x, "half"), "i16");
  const Reg bits = w.cast("bitcast", x, "i32");
  const Reg odd = w.op("and", w.op("lshr", bits, integer(16, "i32")), integer(1, "i32"));
  const Reg nudged = w.op("add", w.op("add", bits, integer(0x7fff, "i32")), odd);
  const Reg rounded = w.op("lshr", nudged, integer(16, "i32"));
  return w.cast("trunc", w.select(w.compare("fcmp uno", x, x), integer(0x7fc0, "i32"), rounded),
                "i16");
}

Reg convert(Writer& w, DType from, DType to, const Reg& x) {
  if (from == to) return x;
  if (is_half(from)) return convert(w, DType::F32, to, half_to_float(w, from, x));
  if (is_half(to)) return float_to_half(w, to, convert(w, from, DType::F32, x));
  if (to == DType::Bool)
    return w.compare(is_float(from) ? "fcmp une" : "icmp ne", x, emit_constant(from, 0));
  const std::string_view element = element_of(to);
  if (is_float(from) && is_float(to))
    return w.cast(to == DType::F64 ? "fpext" : "fptrunc", x, element);
  if (is_float(to)) return w.cast(is_unsigned(from) ? "uitofp" : "sitofp", x, element);
  if (is_float(from)) {
    // As in C++, a small type is reached through a wider one, and wraps. A value out of range may
    // give any number, but `freeze` keeps it from being LLVM's poison.
    const DType wide = to == DType::I64 || to == DType::U8 ? DType::I64 : DType::I32;
    const Reg whole = w.cast("fptosi", x, element_of(wide));
    return convert(w, wide, to, w.assign(whole.element, whole.lanes, "freeze ", whole.typed()));
  }
  if (from != DType::Bool && size_of(to) < size_of(from)) return w.cast("trunc", x, element);
  return w.cast(is_unsigned(from) ? "zext" : "sext", x, element);
}

// The processor traps on a divisor of 0, and on -1 with the least dividend. Both are replaced by 1.
Reg divide_integers(Writer& w, Prim prim, DType dtype, const Reg& a, const Reg& b) {
  const Reg zero = integer(0, b.element);
  const Reg nonzero = w.select(w.compare("icmp eq", b, zero), integer(1, b.element), b);
  if (is_unsigned(dtype)) return w.op(prim == Prim::Div ? "udiv" : "urem", a, nonzero);
  const Reg negates = w.compare("icmp eq", b, integer(-1, b.element));
  const Reg safe = w.select(negates, integer(1, b.element), nonzero);
  if (prim == Prim::Rem) return w.op("srem", a, safe);
  const Reg negated = w.op("sub", zero, a);
  return w.select(negates, negated, w.op("sdiv", a, safe));
}

Reg integer_op(Writer& w, Prim prim, DType dtype, const Reg& a, const Reg& b) {
  const char sign = is_unsigned(dtype) ? 'u' : 's';
  switch (prim) {
    case Prim::Neg: return w.op("sub", integer(0, a.element), a);
    case Prim::Abs:
      return sign == 'u' ? a : w.intrinsic("smax", {a, w.op("sub", integer(0, a.element), a)});
    case Prim::Not: return w.op("xor", a, integer(-1, a.element));
    case Prim::Div:
    case Prim::Rem: return divide_integers(w, prim, dtype, a, b);
    case Prim::Max:
    case Prim::Min:
      if (dtype == DType::Bool) return w.op(prim == Prim::Max ? "or" : "and", a, b);
      return w.intrinsic(concat(sign, info(prim).name), {a, b});
    case Prim::Eq:
    case Prim::Ne: return w.compare(concat("icmp ", info(prim).name), a, b);
    case Prim::Lt:
    case Prim::Le: return w.compare(concat("icmp ", sign, info(prim).name), a, b);
    default: return w.op(info(prim).name, a, b);
  }
}

Reg float_op(Writer& w, Prim prim, const std::vector<Reg>& operands, const Target& target) {
  const Reg& a = operands.front();
  const Reg& b = operands.back();
  switch (prim) {
    case Prim::Neg: return w.assign(a.element, a.lanes, "fneg ", a.typed());
    case Prim::Abs: return w.intrinsic("fabs", operands);
    case Prim::Round: return w.intrinsic("nearbyint", operands);
    case Prim::Floor:
    case Prim::Ceil:
    case Prim::Trunc:
    case Prim::Sqrt:
    case Prim::Fma: return w.intrinsic(info(prim).name, operands);
    case Prim::Add:
    case Prim::Sub:
    case Prim::Mul:
    case Prim::Div: return w.op(concat('f', info(prim).name), a, b);
    case Prim::Max:
    case Prim::Min: {
      // NaN wins, from either side.
      const Reg takes_b = w.compare(prim == Prim::Max ? "fcmp ogt" : "fcmp olt", b, a);
      const Reg winner = w.select(takes_b, b, a);
      return w.select(w.compare("fcmp uno", b, b), b, winner);
    }
    case Prim::Ne: return w.compare("fcmp une", a, b);
    case Prim::Eq:
    case Prim::Lt:
    case Prim::Le: return w.compare(concat("fcmp o", info(prim).name), a, b);
    default: return emit_math(w, prim, operands, target);
  }
}

}  // namespace

std::string_view element_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "i1";
    case DType::U8:
    case DType::I8: return "i8";
    case DType::I32: return "i32";
    case DType::I64: return "i64";
    case DType::F32: return "float";
    case DType::F64: return "double";
    default: return "i16";
  }
}

Reg emit_constant(DType dtype, int64_t bits) {
  if (is_float(dtype)) return real(std::bit_cast<double>(bits), element_of(dtype));
  return integer(bits, element_of(dtype));
}

Reg emit_pointwise(Writer& w, Prim prim, DType dtype, DType result,
                   const std::vector<Reg>& operands, const Target& target) {
  if (prim == Prim::Convert) return convert(w, dtype, result, operands[0]);
  if (prim == Prim::Select) return w.select(operands[0], operands[1], operands[2]);
  if (is_float(dtype)) return float_op(w, prim, operands, target);
  return integer_op(w, prim, dtype, operands.front(), operands.back());
}

Reg emit_sum_as(Writer& w, DType dtype, const Reg& x, const Target& target) {
  if (dtype != DType::BF16 || !target.has_bfloat16_dots) return convert(w, DType::F32, dtype, x);
  const Reg rounded =
      target.is_x86 ? w.call("llvm.x86.avx512bf16.cvtneps2bf16.512", {{}, "bfloat", x.lanes}, {x})
                    : w.cast("fptrunc", x, "bfloat");
  return w.cast("bitcast", rounded, "i16");
}

Reg emit_identity(Prim reduction, DType dtype) {
  const std::string_view element = element_of(dtype);
  if (reduction == Prim::ReduceSum || reduction == Prim::ReduceProd) {
    const int one = reduction == Prim::ReduceProd ? 1 : 0;
    return is_float(dtype) ? real(one, element) : integer(one, element);
  }
  const bool max = reduction == Prim::ReduceMax;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (is_float(dtype)) return real(max ? -kInfinity : kInfinity, element);
  return integer(max ? lowest(dtype) : highest(dtype), element);
}

// Folds the upper half of the lanes onto the lower, repeatedly, so that the order is fixed.
Reg emit_horizontal(Writer& w, Prim reduction, DType dtype, const Reg& x) {
  const auto fold = [&](const Reg& a, const Reg& b) {
    return emit_pointwise(w, ir::combiner(reduction), dtype, dtype, {a, b}, {});
  };
  if (x.lanes == 2) {
    const Reg first = w.assign(x.element, 1, "extractelement ", x.typed(), ", i32 0");
    return fold(first, w.assign(x.element, 1, "extractelement ", x.typed(), ", i32 1"));
  }
  const int half = x.lanes / 2;
  const Reg low = w.shuffle(x, x, 0, half);
  return emit_horizontal(w, reduction, dtype, fold(low, w.shuffle(x, x, half, half)));
}

}  // namespace tarry::cpu
