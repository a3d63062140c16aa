// A convolution relates an image, a kernel and features, and any one of them is a contraction of
// the other two. Arrays are (batch, channel, space...), with any strides.
#include "cpu/ops/conv/convolution.h"

#include <cstring>
#include <numeric>
#include <optional>

#include "cpu/ops/conv/depthwise.h"
#include "cpu/ops/conv/implicit_gemm.h"
#include "cpu/ops/conv/winograd.h"
#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Strided;

// With fewer channels in a group, most of a tile's work is not arithmetic.
constexpr int64_t kMinChannels = 4;
constexpr int64_t kMaxMembers = 8;

void extend(Axes& walk, int64_t extent, int64_t stride) {
  walk.shape.push_back(extent);
  walk.strides.push_back(stride);
}

// Reorders two walks of the same dimensions to follow the second through memory.
void follow(Axes& other, Axes& leader) {
  Dims sizes = leader.strides;
  for (int64_t& size : sizes) size = std::abs(size);
  const Dims order = ir::memory_order(sizes);
  for (Axes* walk : {&other, &leader})
    *walk = {ir::permuted(walk->shape, order), ir::permuted(walk->strides, order), walk->offset};
}

// The batch and the places of an array, each `steps` apart.
Axes places_of(const Strided& array, const Dims& counts, const Dims& steps) {
  Axes walk{{array.shape[0]}, {array.strides[0]}, array.offset};
  for (size_t d = 0; d < counts.size(); ++d)
    extend(walk, counts[d], array.strides[d + 2] * steps[d]);
  return walk;
}

Dims space_of(const Strided& array) { return {array.shape.begin() + 2, array.shape.end()}; }

// Those that the convolution has no use for are null.
struct Kernels {
  BlockKernels<IndexedTileKernels> blocks;
  std::shared_ptr<const DepthwiseKernels> depthwise;
  std::optional<Winograd> winograd;
};

template <class T>
class Convolver {
 public:
  using In = Array<const T>;
  using Out = Array<T>;

  Convolver(const ir::WindowAttrs& w, const Kernels& kernels, const Threads& threads)
      : w_(w),
        rank_(w.stride.size()),
        ones_(rank_, 1),
        zeros_(rank_),
        kernels_(kernels),
        threads_(threads),
        padder_{*kernels.blocks.transposer, threads} {}

  void features(const In& given, const In& weights, const T* bias, const Out& result) const {
    if (by_winograd(&Winograd::features, given, weights, bias, result)) return;
    const In image = padded(given, w_.padding, w_.padding);
    const In kernel = laid_out(weights);
    const Out stage = staged(result);
    const Out out = by_members(stage, rank_ + 2);
    const int64_t outputs = kernel.layout.shape[0] / w_.groups;
    ImplicitGemm c = patches(image.layout, kernel.layout, space_of(out.layout));
    c.x.result = places_of(out.layout, space_of(out.layout), ones_);
    c.y.own = {{outputs}, {kernel.layout.strides[0]}};
    c.y.result = {{outputs}, {out.layout.strides[1]}};
    c.y.group = outputs * kernel.layout.strides[0];
    c.result_group = outputs * out.layout.strides[1];
    run(c, image.data, kernel, bias, out.data);
    deliver(stage, result);
  }

  void kernel(const In& given, const In& gradient, const Out& result) const {
    if (by_winograd(&Winograd::kernel, given, gradient, result)) return;
    const In image = padded(given, w_.padding, w_.padding);
    const In features = kernels_.depthwise ? padded(gradient, zeros_, zeros_) : gradient;
    const Out stage = staged(with_first_two_swapped(result));
    const Out out = with_first_two_swapped(by_members(stage, rank_ + 2));
    const int64_t outputs = out.layout.shape[0] / w_.groups;
    const Strided& f = features.layout;
    ImplicitGemm c = patches(image.layout, out.layout, space_of(f));
    std::swap(c.x.own, c.x.depth);
    c.x.result = c.y.depth;
    c.y = {{{outputs}, {f.strides[1]}},
           places_of(f, space_of(f), ones_),
           {{outputs}, {out.layout.strides[0]}},
           outputs * f.strides[1]};
    c.result_group = outputs * out.layout.strides[0];
    run(c, image.data, features, nullptr, out.data);
    deliver(stage, with_first_two_swapped(result));
  }

  // The places of one phase, which are a stride apart, are all reached by the same taps.
  void image(const In& given, const In& weights, const T* bias, const Out& result) const {
    if (by_winograd(&Winograd::image, given, weights, bias, result)) return;
    const In kernel = laid_out(weights);
    const Out stage = staged(result);
    const Out out = by_members(stage, rank_ + 2);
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
    std::vector<ImplicitGemm> phases;
    bool has_gaps = false;
    for (int64_t p = 0; p < ir::product(w_.stride); ++p) {
      phases.push_back(phase(p, features.layout, low, kernel.layout, out.layout));
      has_gaps |= ir::product(phases.back().x.depth.shape) == 0;
    }
    if (has_gaps) fill(out, bias);
    for (const ImplicitGemm& c : phases) {
      if (ir::product(c.x.depth.shape) > 0 && ir::product(c.x.own.shape) > 0)
        run(c, features.data, kernel, bias, out.data);
    }
    deliver(stage, result);
  }

 private:
  template <class Method, class... Arguments>
  bool by_winograd(Method method, const Arguments&... arguments) const {
    if constexpr (std::is_same_v<T, float>) {
      return kernels_.winograd && (*kernels_.winograd.*method)(arguments...);
    }
    return false;
  }

  void run(const ImplicitGemm& c, const T* x, const In& y, const T* bias, T* out) const {
    if (kernels_.depthwise) return kernels_.depthwise->contract(c, x, y.data, bias, out, threads_);
    contract(c, x, y.data, bias, out, kernels_.blocks, threads_, y.packed_weights);
  }

  In padded(const In& x, const Dims& low, const Dims& high) const {
    if (kernels_.depthwise)
      return by_members(padder_.padded(by_groups(x, w_.groups), low, high, true), rank_ + 2);
    const Strided& layout = x.layout;
    const bool channels_last = layout.strides[1] == 1 && layout.shape[1] * sizeof(T) >= 64;
    return padder_.padded(x, low, high, channels_last);
  }

  // Vectors across the groups need those adjacent in the kernel and in the result too.
  In laid_out(const In& kernel) const {
    if (!kernels_.depthwise) return kernel;
    return with_first_two_swapped(padded(with_first_two_swapped(kernel), zeros_, zeros_));
  }
  Out staged(const Out& result) const {
    if (!kernels_.depthwise) return result;
    const Out grouped = by_groups(result, w_.groups);
    return padder_.output_for(grouped, grouped.layout.shape);
  }
  void deliver(const Out& stage, const Out& result) const {
    if (kernels_.depthwise) padder_.deliver(stage, by_groups(result, w_.groups));
  }

  // Of `x`, all but its result; of `y`, its depth.
  ImplicitGemm patches(const Strided& image, const Strided& kernel, const Dims& counts) const {
    const int64_t inputs = kernel.shape[1];
    ImplicitGemm c{.x = {places_of(image, counts, w_.stride),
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

  ImplicitGemm phase(int64_t number, const Strided& features, const Dims& low,
                     const Strided& kernel, const Strided& out) const {
    const int64_t outputs = kernel.shape[0] / w_.groups;
    const int64_t inputs = kernel.shape[1];
    ImplicitGemm c{{{{out.shape[0]}, {features.strides[0]}},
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
    if (kernels_.depthwise)
      return void(std::fill_n(out.data, out.layout.shape[0] * out.layout.strides[0], T(0)));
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

  const ir::WindowAttrs& w_;
  size_t rank_;
  Dims ones_;
  Dims zeros_;
  const Kernels& kernels_;
  const Threads& threads_;
  Padder<T> padder_;
};

// Whether its groups fill so much more of a vector than the channels of one do, that it pays to
// rearrange every array.
bool is_depthwise(const ir::WindowAttrs& w, const ArrayType& kernel) {
  const int64_t members = std::max(kernel.shape[0] / w.groups, kernel.shape[1]);
  return kMinChannels * members <= w.groups && members <= kMaxMembers && !w.transposed;
}

Kernels kernels_for(const ir::WindowAttrs& w, const ArrayType& kernel, const Dims& image,
                    KernelCache& cache, const Threads& threads) {
  const auto transposer = cache.routines<Transposer>(kernel.dtype);
  if (is_depthwise(w, kernel))
    return {{nullptr, transposer}, cache.routines<DepthwiseKernels>(kernel.dtype)};
  Kernels kernels{{cache.routines<IndexedTileKernels>(kernel.dtype), transposer}};
  if (Winograd::suits(w, kernel, image)) {
    kernels.winograd = {w.padding,
                        {cache.routines<TileKernels>(kernel.dtype), transposer},
                        cache.routines<WinogradTransforms>(kernel.dtype),
                        &threads};
  }
  return kernels;
}

// Counts a padded copy of every array, and the weights in Winograd's basis for every thread.
int64_t scratch_elements(const ir::WindowAttrs& w, const Dims& weights,
                         std::initializer_list<Dims> arrays, int64_t team) {
  constexpr int64_t kMostLanes = 16;
  constexpr int64_t kWinogradGrowth = 4;
  int64_t total = kWinogradGrowth * (team + 1) * ir::product(weights);
  for (const Dims& shape : arrays) {
    int64_t padded = shape[0] * round_up(shape[1], kMostLanes);
    for (size_t d = 0; d < w.padding.size(); ++d)
      padded *= shape[d + 2] + 2 * std::max(w.padding[d], w.dilation[d] * weights[d + 2]);
    total += padded;
  }
  return total;
}

template <class T>
Routine prepare(const ir::Node& node, const std::vector<ArrayType>& operands,
                const std::vector<ir::Type>& results, KernelCache& cache, const Threads& threads) {
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  std::vector<Strided> outputs;
  for (const ir::Type& type : results)
    outputs.push_back(ir::transposed(type.shape, ir::inverse(w.order(type.rank()))));
  const bool forward = node.prim == ir::Prim::Convolution;
  const int64_t scratch = scratch_elements(
      w, operands[forward ? 1 : 2].shape,
      {operands[0].shape, forward ? outputs[0].shape : operands[1].shape}, threads.count());
  return {
      [=, kernels = kernels_for(w, operands[forward ? 1 : 2], operands[0].shape, cache, threads),
       threads = &threads](const Routine::Frame& frame) {
        const auto in = [&](size_t i) {
          return Array<const T>{reinterpret_cast<const T*>(frame.operands[i]),
                                {operands[i].shape, operands[i].strides},
                                nullptr,
                                i == 1 ? frame.packed_weights : nullptr};
        };
        size_t made = 0;
        const auto out = [&] {
          const runtime::BufferRef& buffer = frame.allocated[made] =
              runtime::allocate(ir::product(outputs[made].shape) * sizeof(T));
          return Array<T>{reinterpret_cast<T*>(buffer->data()), outputs[made++]};
        };
        const Convolver<T> c(w, kernels, *threads);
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
      },
      scratch * int64_t{sizeof(T)}};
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
      w.groups > 1 && std::min(kernel.shape[0] / w.groups, kernel.shape[1]) < kMinChannels;
  return (kernel.dtype == ir::DType::F32 || kernel.dtype == ir::DType::F64) && has_plain_bias &&
         (!is_thin || is_depthwise(w, kernel));
}

Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, KernelCache& kernels,
                            const Threads& threads) {
  return (operands[0].dtype == ir::DType::F32 ? prepare<float> : prepare<double>)(node, operands,
                                                                                  results, kernels,
                                                                                  threads);
}

}  // namespace tarry::cpu
