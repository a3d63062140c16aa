// Interpolation and padding. Most work one dimension at a time.
#include <algorithm>
#include <bit>

#include "aten/lowerings/probed.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

// Along the last dimension elements move one by one, so it has its turn when there are fewest.
Dims turns(const Dims& from, const Dims& to, int space) {
  Dims order = ir::all_dims(space);
  std::ranges::stable_sort(order, {}, [&](int64_t d) {
    const size_t dim = from.size() - space + d;
    return d + 1 == space ? 1 : to[dim] < from[dim] ? 0 : 2;
  });
  return order;
}

// Which input each of `outputs` elements copies, along the `d`th of `space` dimensions.
using Source =
    std::function<Expr(Call&, int64_t inputs, int64_t outputs, int d, int space, bool backward)>;

Expr padded(Call& call, int64_t outputs, int d, int space, bool backward) {
  const int64_t before = call[backward ? 2 : 1].toIntVector().at(2 * (space - 1 - d));
  return iota(call.builder(), outputs) - static_cast<double>(before);
}

Expr replicated(Call& call, int64_t inputs, int64_t outputs, int d, int space, bool backward) {
  return minimum(maximum(padded(call, outputs, d, space, backward), 0),
                 static_cast<double>(inputs - 1));
}

Expr reflected(Call& call, int64_t inputs, int64_t outputs, int d, int space, bool backward) {
  const auto last = static_cast<double>(inputs - 1);
  return last - abs(last - abs(padded(call, outputs, d, space, backward)));
}

// In floats, as eager does it.
Source nearest(bool exact) {
  return [exact](Call& call, int64_t inputs, int64_t outputs, int d, int, bool backward) {
    const int at = (backward ? 3 : 2) + d;
    const double scale = call.has(at) ? call[at].toDouble() : 0;
    const float ratio = static_cast<float>(inputs) / static_cast<float>(outputs);
    // Its kernels disagree on a scale that is not the sizes' own where these are equal or double.
    require(call.meta(0).scalar_type() != at::kDouble || outputs % inputs == 0);
    require(scale <= 0 || static_cast<float>(1 / scale) == ratio ||
            (outputs != inputs && outputs != 2 * inputs));
    const Expr i = iota(call.builder(), outputs).to(DType::F32) + (exact ? 0.5 : 0);
    return minimum(floor(i * (scale > 0 ? 1 / scale : ratio)).to(DType::I64),
                   static_cast<double>(inputs - 1));
  };
}

Expr copy_along(Call& call, const Expr& x, const Meta& result, int d, int space, bool backward,
                const Source& source) {
  const int dim = x.rank() - space + d;
  Dims shape = x.shape();
  shape[dim] = result.sizes[dim];
  const auto [inputs, outputs] =
      backward ? std::pair(shape[dim], x.size(dim)) : std::pair(x.size(dim), shape[dim]);
  const Expr index = source(call, inputs, outputs, d, space, backward).along(dim, x.rank());
  return backward ? scatter(x.constant(0).expand(shape), dim, index, x, ir::Combine::Add)
                  : gather(x, dim, index);
}

Expr copy_from(Call& call, const Meta& result, int space, bool backward, const Source& source) {
  Expr x = backward ? floats(call, 0).widen() : call.tensor(0);
  for (int64_t d : turns(x.shape(), result.sizes, space))
    x = copy_along(call, x, result, static_cast<int>(d), space, backward, source);
  return x;
}

// Where floats are exact, each input has a run of outputs, and its gradient is their sum.
Expr nearest_backward(Call& call, const Meta& result, int space, bool exact) {
  Expr x = floats(call, 0).widen();
  for (int d = 0; d < space; ++d) {
    const int dim = x.rank() - space + d;
    const int64_t run = x.size(dim) / result.sizes[dim];
    if (run * result.sizes[dim] != x.size(dim) ||
        !std::has_single_bit(static_cast<uint64_t>(run)) || x.size(dim) > 1 << 22 ||
        (call.has(3 + d) && call[3 + d].toDouble() != static_cast<double>(run))) {
      x = copy_along(call, x, result, d, space, true, nearest(exact));
      continue;
    }
    Dims shape = x.shape();
    shape[dim] = result.sizes[dim];
    Dims split = shape;
    split.insert(split.begin() + dim + 1, run);
    x = sum(x.reshape(split), {dim + 1}).reshape(shape);
  }
  return x;
}

// Each output mixes its two neighbours, and its gradient goes to them.
Expr linear(Call& call, const Meta& result, int space, bool backward) {
  Expr x = floats(call, 0);
  require(!is_half(x.dtype()));
  const int at = backward ? 3 : 2;
  const bool corners = call[at].toBool();
  for (int64_t d : turns(x.shape(), result.sizes, space)) {
    const int64_t dim = x.rank() - space + d;
    Dims shape = x.shape();
    shape[dim] = result.sizes[dim];
    const int64_t count = backward ? x.size(dim) : shape[dim];
    const auto inputs = static_cast<double>(backward ? shape[dim] : x.size(dim));
    const auto outputs = static_cast<double>(count);
    if (inputs == outputs) {
      // As in eager, an infinity becomes NaN.
      x = x + x * 0;
      continue;
    }
    const int scale_at = at + 1 + static_cast<int>(d);
    const double given = call.has(scale_at) ? call[scale_at].toDouble() : 0;
    const double step = corners     ? (count > 1 ? (inputs - 1) / (outputs - 1) : 0)
                        : given > 0 ? 1 / given
                                    : inputs / outputs;
    const Expr i = iota(call.builder(), count).to(x.dtype()).along(dim, x.rank());
    const Expr place =
        corners ? i * step : maximum(fma(i + 0.5, i.constant(step), i.constant(-0.5)), 0);
    const Expr floored = minimum(floor(place), inputs - 1);
    const Expr weight = minimum(place - floored, 1);
    const Expr below = floored.to(DType::I64);
    const Expr above = minimum(below + 1, inputs - 1);
    if (backward) {
      const Expr near =
          scatter(x.constant(0).expand(shape), dim, below, x * (1 - weight), ir::Combine::Add);
      x = scatter(near, dim, above, x * weight, ir::Combine::Add);
    } else {
      x = gather(x, dim, below) * (1 - weight) + gather(x, dim, above) * weight;
    }
  }
  return x;
}

// PyTorch's composite would write at a run-time offset, which hides the layout from the engine.
Expr constant_pad(Call& call, const Meta& result) {
  const std::optional<DType> dtype = to_ir(result.dtype);
  require(dtype.has_value());
  const Expr filler = call.number(2, dtype.value());
  if (call.meta(0).numel() == 0) return filler.expand(result.sizes);
  Expr x = call.tensor(0);
  const Dims margins = call[1].toIntVector();
  const Dims order = ir::memory_order(result.strides);
  const Dims shape = ir::permuted(result.sizes, order);
  const Dims strides = ir::row_major_strides(shape);
  int64_t offset = 0;
  for (int64_t i = 0; i < std::ssize(margins); i += 2) {
    const int64_t dim = x.rank() - 1 - i / 2;
    const int64_t cut = std::max<int64_t>(-margins[i], 0);
    x = x.narrow(dim, cut, x.size(dim) - cut + std::min<int64_t>(margins[i + 1], 0));
    offset += (margins[i] + cut) * strides[ir::inverse(order)[dim]];
  }
  if (x.numel() == 0) return filler.expand(result.sizes);
  const ir::ValueId whole = call.builder().write(filler.expand(shape).id(), x.permute(order).id(),
                                                 {ir::permuted(x.shape(), order), strides, offset});
  return Expr(call.builder(), whole).permute(ir::inverse(order));
}

}  // namespace

void add_resampling(Rules& rules) {
  rules.add("constant_pad_nd", probed(constant_pad));
  for (const bool backward : {false, true}) {
    for (const int space : {1, 2, 3}) {
      const auto add = [&](std::string_view name, std::function<Expr(Call&, const Meta&)> compute) {
        rules.add(concat(name, space, 'd', backward ? "_backward" : ""),
                  probed(std::move(compute)));
      };
      for (const bool reflects : {false, true}) {
        add(reflects ? "reflection_pad" : "replication_pad", [=](Call& call, const Meta& result) {
          return copy_from(call, result, space, backward, reflects ? reflected : replicated);
        });
      }
      for (const bool exact : {false, true}) {
        add(exact ? "_upsample_nearest_exact" : "upsample_nearest",
            [=](Call& call, const Meta& result) {
              return backward ? nearest_backward(call, result, space, exact)
                              : copy_from(call, result, space, false, nearest(exact));
            });
      }
      add(space == 1   ? "upsample_linear"
          : space == 2 ? "upsample_bilinear"
                       : "upsample_trilinear",
          [=](Call& call, const Meta& result) { return linear(call, result, space, backward); });
    }
  }
}

}  // namespace tarry::aten
