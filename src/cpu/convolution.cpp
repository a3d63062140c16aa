// A convolution relates an image, a kernel and features, and any one of them is a contraction of
// the other two. Arrays are (batch, channel, space...), with any strides, so no layout is
// converted.
#include "cpu/convolution.h"

#include <cstring>
#include <numeric>

#include "cpu/blocks.h"
#include "cpu/contraction.h"
#include "cpu/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Strided;

// With fewer channels in a group, most of a tile's work is not arithmetic.
constexpr int64_t kFewestChannels = 4;

void extend(Walk& walk, int64_t extent, int64_t stride) {
  walk.shape.push_back(extent);
  walk.strides.push_back(stride);
}

// Reorders two walks of the same dimensions to follow the second through memory.
void follow(Walk& other, Walk& leader) {
  Dims sizes = leader.strides;
  for (int64_t& size : sizes) size = std::abs(size);
  const Dims order = ir::memory_order(sizes);
  for (Walk* walk : {&other, &leader})
    *walk = {ir::permuted(walk->shape, order), ir::permuted(walk->strides, order), walk->offset};
}

// The batch and the places of an array, each `steps` apart.
Walk places_of(const Strided& array, const Dims& counts, const Dims& steps) {
  Walk walk{{array.shape[0]}, {array.strides[0]}, array.offset};
  for (size_t d = 0; d < counts.size(); ++d)
    extend(walk, counts[d], array.strides[d + 2] * steps[d]);
  return walk;
}

Dims space_of(const Strided& array) { return {array.shape.begin() + 2, array.shape.end()}; }

template <class T>
struct Array {
  T* data;
  Strided layout;
  runtime::BufferRef owner;
};

template <class T>
class Convolver {
 public:
  using In = Array<const T>;
  using Out = Array<T>;

  Convolver(const ir::WindowAttrs& w, const MatmulKernels& kernels, const Threads& threads)
      : w_(w), rank_(w.stride.size()), ones_(rank_, 1), kernels_(kernels), threads_(threads) {}

  void features(const In& given, const In& kernel, const T* bias, const Out& out) const {
    const In image = padded(given, w_.padding, w_.padding);
    const int64_t outputs = kernel.layout.shape[0] / w_.groups;
    Contraction c = patches(image.layout, kernel.layout, space_of(out.layout));
    c.x.result = places_of(out.layout, space_of(out.layout), ones_);
    c.y.own = {{outputs}, {kernel.layout.strides[0]}};
    c.y.result = {{outputs}, {out.layout.strides[1]}};
    c.y.group = outputs * kernel.layout.strides[0];
    c.result_group = outputs * out.layout.strides[1];
    contract(c, image.data, kernel.data, bias, out.data, kernels_, threads_);
  }

  void kernel(const In& given, const In& features, const Out& out) const {
    const In image = padded(given, w_.padding, w_.padding);
    const int64_t outputs = out.layout.shape[0] / w_.groups;
    const Strided& f = features.layout;
    Contraction c = patches(image.layout, out.layout, space_of(f));
    std::swap(c.x.own, c.x.depth);
    c.x.result = c.y.depth;
    c.y = {{{outputs}, {f.strides[1]}},
           places_of(f, space_of(f), ones_),
           {{outputs}, {out.layout.strides[0]}},
           outputs * f.strides[1]};
    c.result_group = outputs * out.layout.strides[0];
    contract<T>(c, image.data, features.data, nullptr, out.data, kernels_, threads_);
  }

  // The places of one phase, which are a stride apart, are all reached by the same taps.
  void image(const In& given, const In& kernel, const T* bias, const Out& out) const {
    Dims low(rank_);
    Dims high(rank_);
    for (size_t d = 0; d < rank_; ++d) {
      const int64_t reach = w_.dilation[d] * (kernel.layout.shape[d + 2] - 1);
      low[d] = std::max<int64_t>(reach - w_.padding[d], 0) / w_.stride[d];
      high[d] = std::max<int64_t>((out.layout.shape[d + 2] - 1 + w_.padding[d]) / w_.stride[d] + 1 -
                                      given.layout.shape[d + 2],
                                  0);
    }
    const In features = padded(given, low, high);
    std::vector<Contraction> phases;
    bool has_gaps = false;
    for (int64_t p = 0; p < ir::product(w_.stride); ++p) {
      phases.push_back(phase(p, features.layout, low, kernel.layout, out.layout));
      has_gaps |= ir::product(phases.back().x.depth.shape) == 0;
    }
    if (has_gaps) fill(out, bias);
    for (const Contraction& c : phases) {
      if (ir::product(c.x.depth.shape) > 0 && ir::product(c.x.own.shape) > 0)
        contract(c, features.data, kernel.data, bias, out.data, kernels_, threads_);
    }
  }

 private:
  // Of `x`, all but its result; of `y`, its depth.
  Contraction patches(const Strided& image, const Strided& kernel, const Dims& counts) const {
    const int64_t inputs = kernel.shape[1];
    Contraction c{.x = {places_of(image, counts, w_.stride),
                        {{inputs}, {image.strides[1]}},
                        {},
                        inputs * image.strides[1]},
                  .y = {.depth = {{inputs}, {kernel.strides[1]}}},
                  .groups = w_.groups};
    for (size_t d = 0; d < rank_; ++d) {
      extend(c.x.depth, kernel.shape[d + 2], image.strides[d + 2] * w_.dilation[d]);
      extend(c.y.depth, kernel.shape[d + 2], kernel.strides[d + 2]);
    }
    follow(c.x.depth, c.y.depth);
    return c;
  }

  Contraction phase(int64_t number, const Strided& features, const Dims& low, const Strided& kernel,
                    const Strided& out) const {
    const int64_t outputs = kernel.shape[0] / w_.groups;
    const int64_t inputs = kernel.shape[1];
    Contraction c{{{{out.shape[0]}, {features.strides[0]}},
                   {{outputs}, {features.strides[1]}},
                   {{out.shape[0]}, {out.strides[0]}},
                   outputs * features.strides[1]},
                  {{{inputs}, {kernel.strides[1]}},
                   {{outputs}, {kernel.strides[0]}},
                   {{inputs}, {out.strides[1]}},
                   outputs * kernel.strides[0]},
                  w_.groups,
                  inputs * out.strides[1]};
    for (size_t d = 0; d < rank_; number /= w_.stride[d++]) {
      const int64_t stride = w_.stride[d];
      const int64_t start = number % stride;
      const int64_t taps = kernel.shape[d + 2];
      const auto distance = [&](int64_t tap) {
        return start + w_.padding[d] - tap * w_.dilation[d];
      };
      int64_t first = 0;
      while (first < taps && distance(first) % stride != 0) ++first;
      const int64_t period = stride / std::gcd(stride, w_.dilation[d]);
      const int64_t count = std::max<int64_t>(ceil_div(out.shape[d + 2] - start, stride), 0);
      extend(c.x.own, count, features.strides[d + 2]);
      extend(c.x.result, count, out.strides[d + 2] * stride);
      extend(c.x.depth, ceil_div(taps - first, period),
             -features.strides[d + 2] * (period * w_.dilation[d] / stride));
      extend(c.y.depth, ceil_div(taps - first, period), kernel.strides[d + 2] * period);
      c.x.own.offset += (distance(first) / stride + low[d]) * features.strides[d + 2];
      c.x.result.offset += start * out.strides[d + 2];
      c.y.depth.offset += first * kernel.strides[d + 2];
    }
    return c;
  }

  // Every element of a dense array becomes its channel's bias, or zero.
  void fill(const Out& out, const T* bias) const {
    const int64_t run =
        out.layout.shape[1] == 1 ? ir::product(out.layout.shape) : out.layout.strides[1];
    run_ranges(
        threads_, ir::product(out.layout.shape) / run, 0.2 * static_cast<double>(run),
        [&](int64_t start, int64_t end) {
          if (bias == nullptr)
            return void(std::memset(out.data + start * run, 0, (end - start) * run * sizeof(T)));
          for (int64_t i = start; i < end; ++i)
            std::fill_n(out.data + i * run, run, bias[i % out.layout.shape[1]]);
        });
  }

  // A copy with zeros around it, whose channels do not fall in the same sets of the cache.
  In padded(const In& x, const Dims& low, const Dims& high) const {
    constexpr int64_t kLine = 64 / sizeof(T);
    constexpr int64_t kAliasing = 1024 / sizeof(T);
    const Strided& from = x.layout;
    Strided to{from.shape, from.strides};
    for (size_t d = 0; d < rank_; ++d) to.shape[d + 2] += low[d] + high[d];
    const bool channels_last = from.strides[1] == 1 && from.shape[1] >= kLine;
    if (to.shape == from.shape && (channels_last || from.strides[1] % kAliasing != 0)) return x;

    const Dims order =
        ir::WindowAttrs{.channels_last = channels_last}.order(static_cast<int>(rank_) + 2);
    int64_t size = 1;
    for (size_t i = order.size(); i-- > 0;) {
      if (size % kAliasing == 0) size += kLine;
      to.strides[order[i]] = size;
      size *= to.shape[order[i]];
    }
    runtime::BufferRef buffer = runtime::allocate(size * sizeof(T));
    T* const canvas = reinterpret_cast<T*>(buffer->data());
    Dims before{0, 0};
    before.insert(before.end(), low.begin(), low.end());
    const Copy copy{ir::permuted(from.shape, order), ir::permuted(from.strides, order),
                    ir::permuted(to.strides, order), ir::permuted(before, order)};
    const int64_t slices = to.shape[order[1]];
    run_ranges(threads_, to.shape[0] * slices, 0.4 * static_cast<double>(copy.to[1]),
               [&](int64_t start, int64_t end) {
                 for (int64_t s = start; s < end; ++s) {
                   T* const slice = canvas + s / slices * copy.to[0] + s % slices * copy.to[1];
                   std::memset(slice, 0, copy.to[1] * sizeof(T));
                   const int64_t i = s % slices - copy.before[1];
                   if (i >= 0 && i < copy.shape[1])
                     copy.run(2, x.data + s / slices * copy.from[0] + i * copy.from[1], slice);
                 }
               });
    return {canvas, std::move(to), std::move(buffer)};
  }

  struct Copy {
    Dims shape, from, to, before;

    void run(size_t dim, const T* source, T* target) const {
      target += before[dim] * to[dim];
      if (dim + 1 < shape.size()) {
        for (int64_t i = 0; i < shape[dim]; ++i)
          run(dim + 1, source + i * from[dim], target + i * to[dim]);
      } else if (from[dim] == 1) {
        std::memcpy(target, source, shape[dim] * sizeof(T));
      } else {
        for (int64_t i = 0; i < shape[dim]; ++i) target[i] = source[i * from[dim]];
      }
    }
  };

  const ir::WindowAttrs& w_;
  size_t rank_;
  Dims ones_;
  const MatmulKernels& kernels_;
  const Threads& threads_;
};

template <class T>
Routine prepare(const ir::Node& node, const std::vector<ArrayType>& operands,
                const std::vector<ir::Type>& results, std::shared_ptr<const MatmulKernels> kernels,
                const Threads& threads) {
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  std::vector<Strided> outputs;
  for (const ir::Type& type : results) {
    const Dims back = ir::inverse(w.order(type.rank()));
    outputs.push_back(
        {ir::permuted(type.shape, back), ir::permuted(ir::row_major_strides(type.shape), back)});
  }
  return {[=, forward = node.prim == ir::Prim::Convolution, kernels = std::move(kernels),
           threads = &threads](const Routine::Frame& frame) {
    const auto in = [&](size_t i) {
      return Array<const T>{reinterpret_cast<const T*>(frame.operands[i]),
                            {operands[i].shape, operands[i].strides}};
    };
    size_t made = 0;
    const auto out = [&] {
      const runtime::BufferRef& buffer = frame.allocated[made] =
          runtime::allocate(ir::product(outputs[made].shape) * sizeof(T));
      return Array<T>{reinterpret_cast<T*>(buffer->data()), outputs[made++]};
    };
    const Convolver<T> c(w, *kernels, *threads);
    if (forward) {
      const T* bias = operands.size() == 3 ? in(2).data : nullptr;
      return w.transposed ? c.image(in(0), in(1), bias, out())
                          : c.features(in(0), in(1), bias, out());
    }
    if ((w.wanted & 1) != 0)
      w.transposed ? c.features(in(0), in(2), nullptr, out())
                   : c.image(in(0), in(2), nullptr, out());
    if ((w.wanted & 2) != 0)
      w.transposed ? c.kernel(in(0), in(1), out()) : c.kernel(in(1), in(0), out());
  }};
}

}  // namespace

bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands) {
  const bool forward = node.prim == ir::Prim::Convolution;
  if (!forward && node.prim != ir::Prim::ConvolutionBackward) return false;
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  const ArrayType& kernel = operands[forward ? 1 : 2];
  const bool has_plain_bias =
      !forward || operands.size() == 2 || operands[2].strides[0] == 1 || operands[2].shape[0] == 1;
  const bool is_thin =
      w.groups > 1 && std::min(kernel.shape[0] / w.groups, kernel.shape[1]) < kFewestChannels;
  return (kernel.dtype == ir::DType::F32 || kernel.dtype == ir::DType::F64) && has_plain_bias &&
         !is_thin;
}

Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results,
                            std::shared_ptr<const MatmulKernels> kernels, const Threads& threads) {
  return (operands[0].dtype == ir::DType::F32
              ? prepare<float>
              : prepare<double>)(node, operands, results, std::move(kernels), threads);
}

}  // namespace tarry::cpu
