// ir/philox.h, and the transform of cpu/support/routines.cpp.
#include <numbers>
#include <utility>

#include "hlo/primitives.h"
#include "ir/philox.h"

namespace tarry::hlo {
namespace {

namespace philox = ir::philox;

// The two halves of a 64-bit number.
struct Pair {
  Array low;
  Array high;
};

Pair add(const Pair& a, const Pair& b) {
  const Array low = a.low + b.low;
  return {low, a.high + b.high + (low < a.low).to(Element::U32)};
}

// Without wide integers it takes four products of 16 bits by 16, and twice as long to compile.
Pair multiply(const Array& x, uint32_t by) {
  if (x.writer().module().target.has_wide_integers) {
    const Array wide = x.to(Element::U64) * by;
    return {wide.to(Element::U32), (wide >> 32).to(Element::U32)};
  }
  const double by_low = by & 0xffffU;
  const double by_high = by >> 16U;
  const Array x_low = x & 0xffff;
  const Array x_high = x >> 16;
  const Array inner = x_high * by_low + ((x_low * by_low) >> 16);
  const Array outer = x_low * by_high + (inner & 0xffff);
  return {x * by, x_high * by_high + (inner >> 16) + (outer >> 16)};
}

// Each element's row-major position. A sum over the dimensions can be sharded along any of them.
Pair positions(Writer& w, const Dims& dims) {
  const Dims strides = ir::row_major_strides(dims);
  const Array zero = w.integer(Element::U32, 0).expand(dims);
  Pair total{zero, zero};
  for (int64_t d = 0; d < std::ssize(dims); ++d) {
    const Array index = w.iota({Element::U32, dims}, d);
    const auto stride = static_cast<uint32_t>(strides[d]);
    if (ir::product(dims) <= UINT32_MAX) {
      total.low = total.low + index * stride;
      continue;
    }
    total = add(total, multiply(index, stride));
    total.high = total.high + index * static_cast<double>(strides[d] >> 32);
  }
  return total;
}

}  // namespace

Array random(ir::Prim prim, const Shape& result, const Array& key, const Array& counter) {
  const auto half = [](const Array& x) { return (x & 0xffffffff).to(Element::U32); };
  auto [left, right] =
      add(positions(key.writer(), result.dims), {half(counter), half(counter >> 32)});
  for (uint32_t round = 0; std::cmp_less(round, philox::kRounds); ++round) {
    const Pair product = multiply(left, philox::kMultiplier);
    left = product.high ^ right ^ (half(key) + round * philox::kKeyStep);
    right = product.low;
  }
  const auto real = [&](const Array& x) { return x.to(result.element); };
  if (prim == ir::Prim::Normal) {
    const Array unit = (real(left) + 0.5) * 0x1p-32;
    const Array angle = real(right) * (0x1p-31 * std::numbers::pi);
    return sqrt(-2 * log(unit)) * elementwise("cosine", {angle});
  }
  if (result.element == Element::F32) return real(left >> 8) * 0x1p-24;
  return real(left) * 0x1p-32 + real(right >> 11) * 0x1p-53;
}

}  // namespace tarry::hlo
