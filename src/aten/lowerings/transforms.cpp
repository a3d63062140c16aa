// Fourier transforms of reals, and distances between all pairs of rows.
#include <cmath>

#include "aten/lowerings/probed.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

constexpr int64_t kMaxTransformedDims = 3;

Expr fourier(Call& call, const Meta& result, bool inverse) {
  const Dims dims = call[1].toIntVector();
  require(!dims.empty() && std::ssize(dims) <= kMaxTransformedDims &&
          (inverse || call[3].toBool()));
  const Dims reals = inverse ? result.sizes : call.meta(0).sizes().vec();
  Dims order = ir::all_dims(static_cast<int>(reals.size()));
  order.erase_if([&](int64_t d) { return std::ranges::count(dims, d) > 0; });
  order.insert(order.end(), dims.begin(), dims.end());
  Dims with_pairs = order;
  with_pairs.push_back(std::ssize(order));

  const Dims signal = ir::permuted(reals, order);
  Dims spectrum = signal;
  spectrum.back() = spectrum.back() / 2 + 1;
  spectrum.push_back(2);
  const Expr x = inverse ? call.pairs(0).permute(with_pairs) : call.tensor(0).permute(order);
  require(!is_half(x.dtype()) && x.shape() == (inverse ? spectrum : signal));
  const Expr y = apply(Prim::Fft, {x}, {{x.dtype(), inverse ? signal : spectrum}},
                       ir::FftAttrs{std::ssize(dims), inverse}.pack())[0];
  // The normalisations are by 1, by the root of the size, and by the size.
  const double scale = std::pow(static_cast<double>(ir::product(ir::permuted(reals, dims))),
                                -0.5 * static_cast<double>(call[2].toInt()));
  return (y * scale).permute(ir::inverse(inverse ? order : with_pairs));
}

// Along the last dimension.
Expr norm(const Expr& difference, double p, const Dims& shape) {
  const Expr a = abs(difference);
  const Dims last{a.rank() - 1};
  if (std::isinf(p)) return reduce(Prim::ReduceMax, a, last).reshape(shape);
  if (p == 0) return sum(where(isnan(a), a, (a > 0).to(a.dtype())), last).reshape(shape);
  if (p == 1) return sum(a, last).reshape(shape);
  return (p == 2 ? sqrt(sum(a * a, last)) : pow(sum(pow(a, p), last), 1 / p)).reshape(shape);
}

Expr cdist(Call& call, const Meta& result) {
  const auto with_axis = [&](int i, int from_the_end) {
    Dims shape = call.tensor(i).shape();
    shape.insert(shape.end() - from_the_end, 1);
    return floats(call, i).widen().reshape(shape);
  };
  return norm(with_axis(0, 1) - with_axis(1, 2), call[2].toDouble(), result.sizes);
}

// Pair k, counted from the last, is in the row that the triangular numbers say.
Expr pdist(Call& call, const Meta& result) {
  const Expr x = floats(call, 0).widen();
  const auto rows = static_cast<double>(x.size(0));
  const Expr back =
      static_cast<double>(result.sizes[0] - 1) - iota(call.builder(), result.sizes[0]);
  const Expr row = ((sqrt((back * 8 + 1).to(DType::F64)) - 1) * 0.5).to(DType::I64);
  const Expr i = rows - 2 - row;
  const Expr j = rows - 1 - (back - row * (row + 1) / 2);
  return norm(gather(x, 0, i.along(0, 2)) - gather(x, 0, j.along(0, 2)), call[1].toDouble(),
              result.sizes);
}

}  // namespace

void add_transforms(Rules& rules) {
  for (const bool inverse : {false, true}) {
    rules.add(inverse ? "_fft_c2r" : "_fft_r2c", probed([inverse](Call& call, const Meta& result) {
                return fourier(call, result, inverse);
              }));
  }
  rules.add("_cdist_forward", probed(cdist, {"p"}));
  rules.add("_pdist_forward", probed(pdist, {"p"}));
}

}  // namespace tarry::aten
