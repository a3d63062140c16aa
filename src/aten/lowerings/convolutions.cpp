// Convolution and pooling. Most stay whole, so these mainly work out and check shapes.
#include <algorithm>
#include <limits>

#include "aten/record/lowering.h"
#include "ir/library.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

using ir::WindowAttrs;

constexpr int64_t kLargestSetting = 1 << 20;
constexpr int64_t kMaxUnrolledTaps = 25;

// A setting for each of `count` dimensions, from one for all or one for each.
Dims settings(const Call& call, int i, int count, int64_t least) {
  Dims values = call[i].toIntVector();
  if (values.size() == 1) values.resize(count, values[0]);
  require(std::ssize(values) == count);
  for (int64_t value : values) require(value >= least && value <= kLargestSetting);
  return values;
}

bool is_channels_last(const at::Tensor& x) {
  return x.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

ir::Type in_order(const ir::Type& type, const WindowAttrs& w) {
  return {type.dtype, ir::permuted(type.shape, w.order(type.rank()))};
}

void results(Call& call, const std::vector<Expr>& values, const WindowAttrs& w) {
  for (const Expr& value : values) call.result_in_order(value, w.order(value.rank()));
}

// The input and weight are at `at` and after it, and the settings follow the next argument.
WindowAttrs convolution_window(Call& call, int at, ir::Type& output) {
  const Expr x = call.tensor(at);
  const Expr weight = call.tensor(at + 1);
  const int space = x.rank() - 2;
  require(is_float(x.dtype()) && weight.dtype() == x.dtype() && weight.rank() == x.rank() &&
          space >= 1 && space <= 3);
  WindowAttrs w{.stride = settings(call, at + 3, space, 1),
                .padding = settings(call, at + 4, space, 0),
                .dilation = settings(call, at + 5, space, 1),
                .output_padding = settings(call, at + 7, space, 0),
                .groups = call[at + 8].toInt(),
                .transposed = call[at + 6].toBool()};
  w.channels_last = (is_channels_last(call.meta(at)) || is_channels_last(call.meta(at + 1))) &&
                    (space == 2 || x.dtype() != DType::F64);
  require(w.groups > 0 && w.groups <= weight.size(0) && weight.size(0) % w.groups == 0);
  require(x.size(1) == (w.transposed ? weight.size(0) : weight.size(1) * w.groups));

  output = {x.dtype(), {x.size(0), w.transposed ? weight.size(1) * w.groups : weight.size(0)}};
  for (int d = 0; d < space; ++d) {
    const int64_t reach = w.dilation[d] * (weight.size(d + 2) - 1) + 1 - 2 * w.padding[d];
    const int64_t size = x.size(d + 2);
    require(w.output_padding[d] < (w.transposed ? w.stride[d] : 1) &&
            (w.transposed || size >= reach));
    output.shape.push_back(w.transposed ? (size - 1) * w.stride[d] + reach + w.output_padding[d]
                                        : (size - reach) / w.stride[d] + 1);
    require(output.shape.back() > 0);
  }
  return w;
}

void convolution(Call& call) {
  ir::Type output;
  const WindowAttrs w = convolution_window(call, 0, output);
  const Expr bias = call.tensor(2);
  require(!bias || bias.type() == ir::Type{output.dtype, {output.shape[1]}});
  results(call,
          apply(Prim::Convolution, {call.tensor(0), call.tensor(1), bias}, {in_order(output, w)},
                w.pack()),
          w);
}

void convolution_backward(Call& call) {
  ir::Type output;
  WindowAttrs w = convolution_window(call, 1, output);
  require(call.tensor(0).type() == output);
  const Expr grad = call.tensor(0);
  const auto wanted = call[10].toBoolList();
  std::vector<ir::Type> types;
  for (const int i : {0, 1}) {
    if (!wanted[i]) continue;
    w.wanted |= 1 << i;
    types.push_back(in_order(call.tensor(i + 1).type(), w));
  }
  const std::vector<Expr> gradients =
      types.empty() ? std::vector<Expr>()
                    : apply(Prim::ConvolutionBackward, {grad, call.tensor(1), call.tensor(2)},
                            types, w.pack());
  auto next = gradients.begin();
  for (const int i : {0, 1}) wanted[i] ? results(call, {*next++}, w) : call.undefined_result();
  Dims others = ir::all_dims(grad.rank());
  others.erase(others.begin() + 1);
  wanted[2] ? call.result(sum(grad.widen(), others).to(grad.dtype()).reshape({grad.size(1)}))
            : call.undefined_result();
}

// With a batch of one, if it has none.
Expr batched(Call& call, int i, int space) {
  const Expr x = call.tensor(i);
  Dims shape = x.shape();
  if (x.rank() == space + 1) {
    // Eager may keep the channels last in the result of a volume that has no batch.
    require(space == 2 || call.meta(i).is_contiguous());
    shape.insert(shape.begin(), 1);
  }
  return x.reshape(shape);
}

void pooled_results(Call& call, const std::vector<Expr>& values, const WindowAttrs& w) {
  if (call.meta(0).dim() == values[0].rank()) return results(call, values, w);
  for (const Expr& value : values)
    call.result(value.reshape({value.shape().begin() + 1, value.shape().end()}));
}

WindowAttrs pooling_window(Call& call, int at, int space, ir::Type& output) {
  output = batched(call, at, space).type();
  require(is_float(output.dtype) && output.rank() == space + 2);
  WindowAttrs w{
      .size = settings(call, at + 1, space, 1),
      .stride = settings(call, call[at + 2].toListRef().empty() ? at + 1 : at + 2, space, 1),
      .padding = settings(call, at + 3, space, 0),
      .dilation = settings(call, at + 4, space, 1),
      .ceil_mode = call[at + 5].toBool(),
      .channels_last = call.meta(at).dim() == space + 2 && is_channels_last(call.meta(at))};
  for (int d = 0; d < space; ++d) {
    int64_t& size = output.shape[d + 2];
    const int64_t room = size + 2 * w.padding[d] - w.dilation[d] * (w.size[d] - 1) - 1;
    require(room >= 0 && 2 * w.padding[d] <= w.size[d]);
    // A last, partial window counts only if it starts inside the input or its leading padding.
    const int64_t steps = room / w.stride[d];
    const bool partial =
        w.ceil_mode && room % w.stride[d] != 0 && (steps + 1) * w.stride[d] < size + w.padding[d];
    size = steps + (partial ? 2 : 1);
  }
  return w;
}

// A small window as a chain of selections over a padded copy. Like eager's, it keeps the first
// maximum or the last NaN. Where nothing uses the indices, they cost nothing.
void unrolled_max_pool(Call& call, const WindowAttrs& w, const Dims& shape) {
  ir::Builder& builder = call.builder();
  const int space = static_cast<int>(w.size.size());
  const Expr x = batched(call, 0, space);
  const Dims order = w.order(x.rank());
  const Dims back = ir::inverse(order);
  Dims padded = x.shape();
  for (int d = 0; d < space; ++d) {
    padded[d + 2] =
        std::max(padded[d + 2] + w.padding[d], (shape[d + 2] - 1) * w.stride[d] + w.size[d]);
  }
  const Dims strides = ir::laid_out(padded, order).strides;
  const Dims places = ir::row_major_strides(x.shape());
  Dims steps = strides;
  int64_t margin = 0;
  Expr corner = call.constant(DType::I64, 0);
  Expr index = corner;
  for (int d = 0; d < space; ++d) {
    steps[d + 2] *= w.stride[d];
    margin += w.padding[d] * strides[d + 2];
    const Expr start = iota(builder, shape[d + 2]).along(back[d + 2], x.rank()) *
                           static_cast<double>(w.stride[d]) -
                       static_cast<double>(w.padding[d]);
    corner = corner + start * static_cast<double>(places[d + 2]);
    index = index + maximum(start, 0) * static_cast<double>(places[d + 2]);
  }
  const Expr lowest = x.constant(-std::numeric_limits<double>::infinity());
  const ir::ValueId canvas =
      builder.write(lowest.expand(ir::permuted(padded, order)).id(), x.permute(order).id(),
                    {ir::permuted(x.shape(), order), ir::permuted(strides, order), margin});

  Expr best = lowest.widen();
  for (int64_t tap = 0; tap < ir::product(w.size); ++tap) {
    ir::Strided region{ir::permuted(shape, order), ir::permuted(steps, order)};
    int64_t place = 0;
    for (int64_t d = space, rest = tap; d-- > 0; rest /= w.size[d]) {
      region.offset += rest % w.size[d] * strides[d + 2];
      place += rest % w.size[d] * places[d + 2];
    }
    const Expr value = Expr(builder, builder.view(canvas, region)).widen();
    const Expr wins = (value > best) | isnan(value);
    best = where(wins, value, best);
    index = where(wins, corner + static_cast<double>(place), index);
  }
  pooled_results(call, {best.to(x.dtype()), index}, w);
}

void max_pool(Call& call, int space) {
  ir::Type output;
  const WindowAttrs w = pooling_window(call, 0, space, output);
  if (ir::product(w.size) <= kMaxUnrolledTaps && ir::product(w.dilation) == 1) {
    return unrolled_max_pool(call, w, output.shape);
  }
  output = in_order(output, w);
  pooled_results(call,
                 apply(Prim::MaxPool, {batched(call, 0, space)},
                       {output, {DType::I64, output.shape}}, w.pack()),
                 w);
}

void max_pool_backward(Call& call, int space) {
  ir::Type output;
  const WindowAttrs w = pooling_window(call, 1, space, output);
  const Expr grad = batched(call, 0, space);
  const Expr x = batched(call, 1, space);
  const Expr indices = batched(call, 7, space);
  require(call.meta(0).dim() == call.meta(1).dim() && grad.type() == output &&
          indices.type() == ir::Type{DType::I64, output.shape});
  pooled_results(
      call, apply(Prim::MaxPoolBackward, {grad, x, indices}, {in_order(x.type(), w)}, w.pack()), w);
}

}  // namespace

void add_convolutions(Rules& rules) {
  rules.add("convolution", convolution);
  rules.add("convolution_backward", convolution_backward);
  for (const int space : {2, 3}) {
    const std::string name = concat("max_pool", space, "d_with_indices");
    rules.add(name, [space](Call& call) { max_pool(call, space); });
    rules.add(name + "_backward", [space](Call& call) { max_pool_backward(call, space); });
  }
}

}  // namespace tarry::aten
