// Average pooling, which works one dimension at a time, and adaptive pooling.
#include "aten/lowerings/probed.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

constexpr int64_t kMaxUnrolled = 15;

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

// Element i of the result is the sum of `size` places from `i * step` on, along `dim` of an array
// of zeros that has `x` at every `spacing`th place from `start` on.
Expr shifted_sums(const Expr& x, int64_t dim, int64_t start, int64_t spacing, int64_t size,
                  int64_t step, int64_t count) {
  ir::Builder& builder = x.builder();
  Dims shape = x.shape();
  shape[dim] = std::max(start + (x.size(dim) - 1) * spacing + 1, (count - 1) * step + size);
  const Dims strides = ir::row_major_strides(shape);
  const auto region = [&](int64_t first, int64_t apart, int64_t length) {
    ir::Strided places{shape, strides, first * strides[dim]};
    places.shape[dim] = length;
    places.strides[dim] *= apart;
    return places;
  };
  const ir::ValueId canvas =
      builder.write(x.constant(0).expand(shape).id(), x.id(), region(start, spacing, x.size(dim)));
  Expr total = x.constant(0);
  for (int64_t i = 0; i < size; ++i)
    total = total + Expr(builder, builder.view(canvas, region(i, step, count)));
  return total;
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

  bool unroll() const { return size > 0 && size <= kMaxUnrolled; }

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
    if (unroll()) return shifted_sums(x, dim, padding, 1, size, stride, outputs);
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
    if (unroll()) return shifted_sums(grad, dim, size - 1 - padding, stride, size, 1, inputs);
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
Expr average_pool(Call& call, const Meta& result, int space, bool adaptive, bool backward) {
  Expr x = floats(call, 0).widen();
  // There eager rounds 16-bit floats at every step.
  require(space == 2 || !is_half(call.tensor(0).dtype()));
  const Dims inputs = backward ? result.sizes : x.shape();
  const Dims outputs = backward ? x.shape() : result.sizes;
  const Dims order = ir::memory_order(result.strides);
  const Dims back = ir::inverse(order);
  x = x.permute(order);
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
                                   .along(back[first + d], x.rank());
  }
  const bool overridden = !adaptive && call.has(at + 5);
  const Expr divisor = overridden ? x.constant(static_cast<double>(call[at + 5].toInt()))
                                  : maximum(count, 1).to(x.dtype());
  if (backward) x = x / divisor;
  for (int d = 0; d < space; ++d)
    x = backward ? all[d].spread(x, back[first + d]) : all[d].sums(x, back[first + d]);
  return (backward ? x : x / divisor).permute(back);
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
  for (const int space : {2, 3}) {
    rules.add(concat("adaptive_max_pool", space, "d_backward"),
              probed([space](Call& call, const Meta& result) {
                return adaptive_max_backward(call, result, space);
              }));
    for (const bool backward : {false, true}) {
      for (const bool adaptive : {false, true}) {
        rules.add(concat(adaptive ? "_adaptive_avg_pool" : "avg_pool", space, 'd',
                         backward ? "_backward" : ""),
                  probed([=](Call& call, const Meta& result) {
                    return average_pool(call, result, space, adaptive, backward);
                  }));
      }
    }
  }
}

}  // namespace tarry::aten
