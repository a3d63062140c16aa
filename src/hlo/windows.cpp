// Convolution and pooling. Arrays here are (batch, channel, space...).
#include <limits>

#include "hlo/primitives.h"
#include "ir/library.h"
#include "ir/text.h"

namespace tarry::hlo {
namespace {

using ir::Prim;
using ir::WindowAttrs;

// A convolution is bilinear in an image and a kernel, and relates them to features. Any one of the
// three is a convolution of the other two. A transposed convolution goes from features to image.
class Convolution {
 public:
  explicit Convolution(const WindowAttrs& w) : w_(w), ones_(w.stride.size(), 1) {}

  Array features(const Array& image, const Array& kernel, const Dims& result) const {
    return convolve(image, kernel, result, w_.stride, w_.padding, ones_, w_.dilation,
                    {w_.groups, 1}, "bf", "oi", "bf");
  }

  Array image(const Array& features, const Array& kernel, const Dims& result) const {
    // Each group's outputs become its inputs.
    Dims grouped = kernel.dims();
    grouped[0] /= w_.groups;
    Dims turned = grouped;
    turned[1] *= w_.groups;
    grouped.insert(grouped.begin(), w_.groups);
    Dims order = ir::all_dims(kernel.rank() + 1);
    std::swap(order[0], order[1]);
    Dims low;
    Dims space;
    for (int d = 0; d < std::ssize(ones_); ++d) {
      low.push_back(w_.dilation[d] * (kernel.size(d + 2) - 1) - w_.padding[d]);
      space.push_back(d + 2);
    }
    const Array flipped =
        (w_.groups == 1 ? kernel : kernel.reshape(grouped).permute(order).reshape(turned))
            .reverse(space);
    return convolve(features, flipped, result, ones_, low, w_.stride, w_.dilation, {w_.groups, 1},
                    "bf", "io", "bf");
  }

  Array kernel(const Array& image, const Array& features, const Dims& result) const {
    return convolve(image, features, result, w_.dilation, w_.padding, ones_, w_.stride,
                    {1, w_.groups}, "fb", "io", "fb");
  }

 private:
  // The padding at the far end is whatever makes the result's size come out.
  static Array convolve(const Array& x, const Array& kernel, const Dims& result, const Dims& stride,
                        const Dims& low, const Dims& x_dilation, const Dims& dilation,
                        const Dims& groups, const char* x_labels, const char* kernel_labels,
                        const char* result_labels) {
    Dims high;
    std::string space;
    Dims spatial;
    for (int d = 0; d < std::ssize(stride); ++d) {
      const int64_t reach =
          (result[d + 2] - 1) * stride[d] + (kernel.size(d + 2) - 1) * dilation[d];
      high.push_back(reach - (x.size(d + 2) - 1) * x_dilation[d] - low[d]);
      append(space, d);
      spatial.push_back(d + 2);
    }
    // XLA's partitioner gets the halos wrong for many ways of cutting an image or a kernel.
    return x.writer()
        .add(Op::Convolution, {x.element(), result},
             {x.unsharded(spatial), kernel.unsharded(spatial)},
             {stride, low, high, x_dilation, dilation, groups},
             concat(x_labels, space, '_', kernel_labels, space, "->", result_labels, space))
        .unsharded(spatial);
  }

  const WindowAttrs& w_;
  Dims ones_;
};

// Of equal maxima the first wins, and of NaNs the last. Padding has no index.
Arrays max_pool(const WindowAttrs& w, const Array& x, const Dims& result) {
  Writer& writer = x.writer();
  const int body = writer.body(
      "max_pool", {x.element(), Element::S64, x.element(), Element::S64}, [](const Arrays& p) {
        const Array tie = (p[1] < 0) | ((p[3] < p[1]) & (p[3] > -1));
        const Array wins = where(isnan(p[2]), eq(p[0], p[0]) | (p[3] > p[1]),
                                 (p[2] > p[0]) | (eq(p[2], p[0]) & tie));
        return Arrays{where(wins, p[2], p[0]), where(wins, p[3], p[1])};
      });
  std::vector<Dims> window{{1, 1}, {1, 1}, {1, 1}, {0, 0}, {0, 0}};
  for (int d = 0; d < std::ssize(w.size); ++d) {
    const int64_t reach = (result[d + 2] - 1) * w.stride[d] + (w.size[d] - 1) * w.dilation[d] + 1;
    const Dims values{w.size[d], w.stride[d], w.dilation[d], w.padding[d],
                      std::max<int64_t>(reach - x.size(d + 2) - w.padding[d], 0)};
    for (size_t i = 0; i < window.size(); ++i) window[i].push_back(values[i]);
  }
  const Dims plane{x.size(0), x.size(1), x.numel() / x.size(0) / x.size(1)};
  return writer.add(
      {Op::ReduceWindow, {{x.element(), result}, {Element::S64, result}}, {}, window, {}, body},
      {x, writer.iota({Element::S64, plane}, 2).reshape(x.dims()),
       x.constant(-std::numeric_limits<double>::infinity()), writer.integer(Element::S64, -1)});
}

Array max_pool_backward(const Array& grad, const Array& indices, const Dims& result) {
  const auto planes = [](const Dims& dims) {
    return Dims{dims[0], dims[1], ir::product(dims) / dims[0] / dims[1]};
  };
  return scatter(grad.constant(0).expand(planes(result)), 2, indices.reshape(planes(grad.dims())),
                 grad.reshape(planes(grad.dims())), ir::Combine::Add)
      .reshape(result);
}

Arrays convolution_backward(const WindowAttrs& w, const Array& grad, const Array& x,
                            const Array& weight) {
  const Convolution c(w);
  Arrays gradients;
  if ((w.wanted & 1) != 0) {
    gradients.push_back(w.transposed ? c.features(grad, weight, x.dims())
                                     : c.image(grad, weight, x.dims()));
  }
  if ((w.wanted & 2) != 0) {
    gradients.push_back(w.transposed ? c.kernel(grad, x, weight.dims())
                                     : c.kernel(x, grad, weight.dims()));
  }
  return gradients;
}

Array convolution(const WindowAttrs& w, const Arrays& in, const Dims& result) {
  const Convolution c(w);
  Array y = w.transposed ? c.image(in[0], in[1], result) : c.features(in[0], in[1], result);
  if (in.size() == 2) return y;
  Dims channels(result.size(), 1);
  channels[1] = result[1];
  return widen(y) + widen(in[2]).reshape(channels).expand(result);
}

}  // namespace

Arrays windowed(const ir::Node& node, const Arrays& operands, const std::vector<Shape>& results) {
  const WindowAttrs w = WindowAttrs::unpack(node.attrs);
  Arrays in;
  // A convolution of 16-bit floats sums in float32 too, but has a kernel only if it gives 16-bit
  // floats.
  const bool pools = node.prim == Prim::MaxPool || node.prim == Prim::MaxPoolBackward;
  for (const Array& operand : operands) in.push_back(pools ? widen(operand) : operand);
  const Dims& stored = results[0].dims;
  const Dims first = ir::permuted(stored, ir::inverse(w.order(static_cast<int>(stored.size()))));
  Arrays out;
  switch (node.prim) {
    case Prim::Convolution: out = {convolution(w, in, first)}; break;
    case Prim::ConvolutionBackward: out = convolution_backward(w, in[0], in[1], in[2]); break;
    case Prim::MaxPool: out = max_pool(w, in[0], first); break;
    default: out = {max_pool_backward(in[0], in[2], first)};
  }
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = pointwise(Prim::Convert, results[i], {out[i].permute(w.order(out[i].rank()))});
  return out;
}

}  // namespace tarry::hlo
