// Average pooling, resampling and padding. Each is linear, and works one dimension at a time.
#include "aten/lowerings/probed.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

// Element i of the result is the sum of `x` along `dim` from `starts[i]` to before `ends[i]`, which
// is over no more than `most` elements.
Expr window_sums(const Expr& x, int64_t dim, const Expr& starts, const Expr& ends, int64_t most) {
  const int rank = x.rank() + 1;
  Dims split = x.shape();
  split.insert(split.begin() + dim, 1);
  const Expr index = starts.along(dim, rank) + iota(x.builder(), most).along(dim + 1, rank);
  const Expr terms =
      where(index < ends.along(dim, rank), gather(x.reshape(split), dim + 1, index), 0);
  Dims shape = x.shape();
  shape[dim] = starts.numel();
  return sum(terms, {dim + 1}).reshape(shape);
}

// The windows of one dimension.
struct Windows {
  int64_t inputs;
  int64_t outputs;
  int64_t size = 0;  // 0 if adaptive
  int64_t stride = 0;
  int64_t padding = 0;

  bool tile() const {
    return size == 0 ? inputs % outputs == 0
                     : size == stride && padding == 0 && size * outputs == inputs;
  }

  // Past the padding, but not yet cut to the input.
  std::pair<Expr, Expr> bounds(ir::Builder& builder) const {
    const auto n = static_cast<double>(inputs);
    const auto m = static_cast<double>(outputs);
    const Expr i = iota(builder, outputs);
    if (size == 0) return {i * n / m, ((i + 1) * n + (m - 1)) / m};
    const Expr start = i * static_cast<double>(stride) - static_cast<double>(padding);
    return {start, minimum(start + static_cast<double>(size), n + static_cast<double>(padding))};
  }

  Expr counts(ir::Builder& builder, bool with_padding) const {
    const auto [start, end] = bounds(builder);
    return with_padding ? end - start
                        : minimum(end, static_cast<double>(inputs)) - maximum(start, 0);
  }

  Expr sums(const Expr& x, int64_t dim) const {
    if (tile()) {
      Dims shape = x.shape();
      shape[dim] = outputs;
      Dims split = shape;
      split.insert(split.begin() + dim + 1, inputs / outputs);
      return sum(x.reshape(split), {dim + 1}).reshape(shape);
    }
    const auto [start, end] = bounds(x.builder());
    return window_sums(x, dim, maximum(start, 0), minimum(end, static_cast<double>(inputs)),
                       std::min(inputs, size == 0 ? inputs / outputs + 2 : size));
  }

  // The transpose: each input sums the windows that it is in.
  Expr spread(const Expr& grad, int64_t dim) const {
    if (tile()) {
      Dims split = grad.shape();
      split.insert(split.begin() + dim + 1, 1);
      Dims repeated = split;
      repeated[dim + 1] = inputs / outputs;
      Dims shape = grad.shape();
      shape[dim] = inputs;
      return grad.reshape(split).expand(repeated).reshape(shape);
    }
    const Expr j = iota(grad.builder(), inputs) + static_cast<double>(padding);
    if (size == 0) {
      const auto n = static_cast<double>(inputs);
      const auto m = static_cast<double>(outputs);
      return window_sums(grad, dim, j * m / n, ((j + 1) * m + (n - 1)) / n, outputs / inputs + 2);
    }
    const auto step = static_cast<double>(stride);
    return window_sums(grad, dim, maximum(j - static_cast<double>(size) + step, 0) / step,
                       minimum(j / step + 1, static_cast<double>(outputs)),
                       (size + stride - 1) / stride);
  }
};

// For the backward pass, the input is argument 1 and the settings are one further on.
Expr average(Call& call, const Meta& result, int space, bool adaptive, bool backward) {
  Expr x = floats(call, 0).widen();
  // There eager rounds halves at every step.
  require(space == 2 || !is_half(call.tensor(0).dtype()));
  const Dims& inputs = backward ? result.sizes : x.shape();
  const Dims& outputs = backward ? x.shape() : result.sizes;
  const int at = backward ? 2 : 1;
  const int first = x.rank() - space;
  std::vector<Windows> all;
  Expr count = call.constant(DType::I64, 1);
  for (int d = 0; d < space; ++d) {
    const auto setting = [&](int i) {
      const Dims values = call[i].toIntVector();
      return values.at(values.size() == 1 ? 0 : d);
    };
    Windows& w = all.emplace_back(Windows{inputs[first + d], outputs[first + d]});
    if (!adaptive) {
      w.size = setting(at);
      w.stride = setting(call[at + 1].toListRef().empty() ? at : at + 1);
      w.padding = setting(at + 2);
    }
    const int64_t tiled = w.inputs / w.outputs;
    count = w.tile() ? count * static_cast<double>(tiled)
                     : count * w.counts(call.builder(), !adaptive && call[at + 4].toBool())
                                   .along(first + d, x.rank());
  }
  const bool overridden = !adaptive && call.has(at + 5);
  const Expr divisor = overridden ? x.constant(static_cast<double>(call[at + 5].toInt()))
                                  : maximum(count, 1).to(x.dtype());
  if (backward) x = x / divisor;
  for (int d = 0; d < space; ++d)
    x = backward ? all[d].spread(x, first + d) : all[d].sums(x, first + d);
  return backward ? x : x / divisor;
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

Expr copy_from(Call& call, const Meta& result, int space, bool backward, const Source& source) {
  Expr x = backward ? floats(call, 0).widen() : call.tensor(0);
  for (int d = 0; d < space; ++d) {
    const int dim = x.rank() - space + d;
    Dims shape = x.shape();
    shape[dim] = result.sizes[dim];
    const auto [inputs, outputs] =
        backward ? std::pair(shape[dim], x.size(dim)) : std::pair(x.size(dim), shape[dim]);
    const Expr index = source(call, inputs, outputs, d, space, backward).along(dim, x.rank());
    x = backward ? scatter(x.constant(0).expand(shape), dim, index, x, ir::Combine::Add)
                 : gather(x, dim, index);
  }
  return x;
}

// The transpose of linear interpolation: each output's gradient goes to its two neighbours.
Expr linear_backward(Call& call, const Meta& result, int space) {
  Expr x = floats(call, 0);
  require(!is_half(x.dtype()));
  const bool corners = call[3].toBool();
  for (int d = 0; d < space; ++d) {
    const int dim = x.rank() - space + d;
    Dims shape = x.shape();
    shape[dim] = result.sizes[dim];
    const auto inputs = static_cast<double>(shape[dim]);
    const auto outputs = static_cast<double>(x.size(dim));
    if (inputs == outputs) continue;
    const double given = call.has(4 + d) ? call[4 + d].toDouble() : 0;
    const double step = corners     ? (inputs - 1) / std::max(outputs - 1, 1.0)
                        : given > 0 ? 1 / given
                                    : inputs / outputs;
    const Expr i = iota(call.builder(), x.size(dim)).to(x.dtype()).along(dim, x.rank());
    const Expr place = corners ? i * step : maximum((i + 0.5) * step - 0.5, 0);
    const Expr below = minimum(floor(place), inputs - 1);
    const Expr weight = minimum(place - below, 1);
    const Expr near = scatter(x.constant(0).expand(shape), dim, below.to(DType::I64),
                              x * (1 - weight), ir::Combine::Add);
    x = scatter(near, dim, minimum(below + 1, inputs - 1).to(DType::I64), x * weight,
                ir::Combine::Add);
  }
  return x;
}

// Each plane's gradient goes where its indices say.
Expr adaptive_max_backward(Call& call, const Meta& result, int space) {
  const Expr grad = floats(call, 0).widen();
  const int64_t planes = ir::product({result.sizes.begin(), result.sizes.end() - space});
  const Dims flat{planes, grad.numel() / planes};
  return scatter(grad.constant(0).expand({planes, ir::product(result.sizes) / planes}), 1,
                 call.tensor(2).reshape(flat), grad.reshape(flat), ir::Combine::Add)
      .reshape(result.sizes);
}

}  // namespace

void add_pooling(Rules& rules) {
  int rank = 0;
  for (const std::string name : {"linear1d", "bilinear2d", "trilinear3d"}) {
    rules.add(concat("upsample_", name, "_backward"),
              probed([space = ++rank](Call& call, const Meta& result) {
                return linear_backward(call, result, space);
              }));
    if (rank == 1) continue;
    rules.add(concat("adaptive_max_pool", rank, "d_backward"),
              probed([space = rank](Call& call, const Meta& result) {
                return adaptive_max_backward(call, result, space);
              }));
  }
  for (const bool backward : {false, true}) {
    for (const int space : {1, 2, 3}) {
      const std::string suffix = concat(space, 'd', backward ? "_backward" : "");
      const auto copying = [&](const std::string& name, const Source& source) {
        rules.add(name + suffix, probed([=](Call& call, const Meta& result) {
                    return copy_from(call, result, space, backward, source);
                  }));
      };
      copying("replication_pad", replicated);
      copying("reflection_pad", reflected);
      copying("upsample_nearest", nearest(false));
      copying("_upsample_nearest_exact", nearest(true));
      for (const bool adaptive : {false, true}) {
        if (space == 1) continue;
        rules.add((adaptive ? "_adaptive_avg_pool" : "avg_pool") + suffix,
                  probed([=](Call& call, const Meta& result) {
                    return average(call, result, space, adaptive, backward);
                  }));
      }
    }
  }
}

}  // namespace tarry::aten
