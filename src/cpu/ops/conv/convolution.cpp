// A convolution relates an input, weights and an output. The forward pass and the two gradients
// each compute one of those from the other two, and a transposed convolution is the same three
// computations with input and output exchanged. This file describes each as an implicit GEMM, and
// picks the method that runs it: Winograd's, the depthwise kernels, or gemm.h.
//
// Arrays are (batch, channel, space...), with any strides. A position is an index of the batch and
// of space, and a tap is a spatial index of the weights.
#include "cpu/ops/routines.h"

#include <cstring>
#include <numeric>
#include <optional>

#include "cpu/ops/conv/depthwise.h"
#include "cpu/ops/conv/implicit_gemm.h"
#include "cpu/ops/conv/winograd.h"
#include "cpu/ops/gemm/gemm.h"
#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Strided;

// With fewer channels in a group, most of a tile's work is not arithmetic.
constexpr int64_t kMinChannels = 4;
// Depthwise kernels rearrange every array. That pays if there are this many times more groups than
// channels in a group, and those channels are too few to fill a tile.
constexpr int64_t kDepthwiseGroupsPerChannel = 4;
constexpr int64_t kMaxDepthwiseChannels = 8;
// In vector instructions.
constexpr double kFillWorkPerElement = 0.2;

void append_axis(Axes& axes, int64_t extent, int64_t stride) {
  axes.shape.push_back(extent);
  axes.strides.push_back(stride);
}

// Reorders the same dimensions of two arrays, so that `leader` is read in the order of its memory.
void sort_like(Axes& follower, Axes& leader) {
  Dims sizes = leader.strides;
  for (int64_t& size : sizes) size = std::abs(size);
  const Dims order = ir::memory_order(sizes);
  for (Axes* axes : {&follower, &leader})
    *axes = {ir::permuted(axes->shape, order), ir::permuted(axes->strides, order), axes->offset};
}

Dims space_of(const Strided& array) { return {array.shape.begin() + 2, array.shape.end()}; }

// The whole batch, and in each spatial dimension `counts` positions that are `steps` apart.
Axes positions(const Strided& array, const Dims& counts, const Dims& steps) {
  Axes axes{{array.shape[0]}, {array.strides[0]}, array.offset};
  for (size_t d = 0; d < counts.size(); ++d)
    append_axis(axes, counts[d], array.strides[d + 2] * steps[d]);
  return axes;
}

Axes all_positions(const Strided& array) {
  return positions(array, space_of(array), Dims(array.shape.size() - 2, 1));
}

// The methods that a convolution does not use are null.
struct Methods {
  std::shared_ptr<const Transposer> transposer;
  std::shared_ptr<const DepthwiseKernels> depthwise;
  std::optional<Winograd> winograd;
  std::shared_ptr<const gemm::Plan> gemm;
};

template <class T>
class Convolver {
 public:
  using In = Array<const T>;
  using Out = Array<T>;

  Convolver(const ir::WindowAttrs& w, const Methods& methods, const Routine::Frame& frame,
            const Threads& threads)
      : w_(w),
        rank_(w.stride.size()),
        no_padding_(rank_),
        methods_(methods),
        frame_(frame),
        threads_(threads),
        padder_{*methods.transposer, threads} {}

  // Rows are output positions, columns are output channels, and K is a window.
  void forward(const In& given_input, const In& given_weights, const T* bias,
               const Out& result) const {
    if (try_winograd(&Winograd::forward, given_input, given_weights, bias, result)) return;
    const In input = padded(given_input, w_.padding, w_.padding);
    const In weights = arranged(given_weights);
    const Out output = output_for(result);
    const Strided out = merge_groups(output, rank_ + 2).layout;
    const int64_t channels = weights.layout.shape[0] / w_.groups;
    const auto [in_input, in_weights] = window(input.layout, weights.layout);
    const ImplicitGemm gemm{
        .x = {.free = positions(input.layout, space_of(out), w_.stride),
              .k = in_input,
              .result = all_positions(out),
              .group_stride = weights.layout.shape[1] * input.layout.strides[1]},
        .y = {.free = {{channels}, {weights.layout.strides[0]}},
              .k = in_weights,
              .result = {{channels}, {out.strides[1]}},
              .group_stride = channels * weights.layout.strides[0]},
        .groups = w_.groups,
        .result_group_stride = channels * out.strides[1]};
    run(gemm, input.data, weights, bias, output.data);
    copy_out(output, result);
  }

  // Rows are a window, columns are output channels, and K is the output positions.
  void weight_gradient(const In& given_input, const In& given_gradient, const Out& result) const {
    if (try_winograd(&Winograd::weight_gradient, given_input, given_gradient, result)) return;
    const In input = padded(given_input, w_.padding, w_.padding);
    const In gradient =
        methods_.depthwise ? padded(given_gradient, no_padding_, no_padding_) : given_gradient;
    const Out output = output_for(with_first_two_swapped(result));
    const Strided out = with_first_two_swapped(merge_groups(output, rank_ + 2)).layout;
    const int64_t channels = out.shape[0] / w_.groups;
    const auto [in_input, in_weights] = window(input.layout, out);
    const ImplicitGemm gemm{
        .x = {.free = in_input,
              .k = positions(input.layout, space_of(gradient.layout), w_.stride),
              .result = in_weights,
              .group_stride = out.shape[1] * input.layout.strides[1]},
        .y = {.free = {{channels}, {gradient.layout.strides[1]}},
              .k = all_positions(gradient.layout),
              .result = {{channels}, {out.strides[0]}},
              .group_stride = channels * gradient.layout.strides[1]},
        .groups = w_.groups,
        .result_group_stride = channels * out.strides[0]};
    run(gemm, input.data, gradient, nullptr, output.data);
    copy_out(output, with_first_two_swapped(result));
  }

  // With a stride, only some taps reach each input position. A phase is the positions that have the
  // same remainders by the strides. The same taps reach them all, so each phase is one GEMM.
  void input_gradient(const In& given_gradient, const In& given_weights, const T* bias,
                      const Out& result) const {
    if (try_winograd(&Winograd::input_gradient, given_gradient, given_weights, bias, result))
      return;
    const In weights = arranged(given_weights);
    const Out output = output_for(result);
    const Out out = merge_groups(output, rank_ + 2);
    // The gradient is padded as far as the first and last input positions would read it.
    Dims low(rank_);
    Dims high(rank_);
    for (size_t d = 0; d < rank_; ++d) {
      const int64_t reach = w_.dilation[d] * (weights.layout.shape[d + 2] - 1);
      const int64_t last_read = (out.layout.shape[d + 2] - 1 + w_.padding[d]) / w_.stride[d];
      low[d] = std::max<int64_t>(reach - w_.padding[d], 0) / w_.stride[d];
      high[d] = std::max<int64_t>(last_read + 1 - given_gradient.layout.shape[d + 2], 0);
    }
    const In gradient = padded(given_gradient, low, high);
    std::vector<ImplicitGemm> phases;
    for (int64_t p = 0; p < ir::product(w_.stride); ++p)
      phases.push_back(phase(p, gradient.layout, low, weights.layout, out.layout));
    const auto has_taps = [](const ImplicitGemm& gemm) { return ir::product(gemm.x.k.shape) > 0; };
    if (!std::ranges::all_of(phases, has_taps)) fill_with_bias(out, bias);
    for (const ImplicitGemm& gemm : phases) {
      if (has_taps(gemm) && ir::product(gemm.x.free.shape) > 0)
        run(gemm, gradient.data, weights, bias, out.data);
    }
    copy_out(output, result);
  }

 private:
  template <class Method, class... Arguments>
  bool try_winograd(Method method, const Arguments&... arguments) const {
    if constexpr (std::is_same_v<T, float>) {
      return methods_.winograd && (*methods_.winograd.*method)(arguments...);
    }
    return false;
  }

  void run(const ImplicitGemm& gemm, const T* x, const In& y, const T* bias, T* out) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (methods_.depthwise) return methods_.depthwise->run(gemm, x, y.data, bias, out, threads_);
    }
    const ir::DType dtype = methods_.gemm->types.result;
    const auto operand = [&](const ImplicitGemm::Operand& axes) {
      return gemm::Operand{dtype, Offsets(axes.free), Offsets(axes.k), axes.group_stride};
    };
    gemm::Problem problem{
        .batch = gemm.groups,
        .a = operand(gemm.x),
        .b = operand(gemm.y),
        .result = {dtype, Offsets(gemm.x.result), Offsets(gemm.y.result), gemm.result_group_stride},
        .bias = {.batch = ir::product(gemm.y.free.shape), .column = 1}};
    auto* const b = reinterpret_cast<std::byte*>(const_cast<T*>(y.data));
    gemm::Gemm(methods_.gemm, std::move(problem))
        .run({reinterpret_cast<std::byte*>(const_cast<T*>(x)),
              y.weights ? frame_.operands.subspan(1, 1) : std::span(&b, 1),
              reinterpret_cast<std::byte*>(out), reinterpret_cast<const std::byte*>(bias)},
             {.weights = y.weights, .epilogue = frame_.epilogue}, threads_);
  }

  // Too few channels to fill a cache line are not worth keeping together.
  static bool has_channels_last(const Strided& x) {
    return x.strides[1] == 1 && x.shape[1] * int64_t{sizeof(T)} >= kCacheLineBytes;
  }
  bool stages_input() const { return methods_.gemm && !methods_.gemm->reads_in_place; }

  // `padded`, `arranged` and `output_for` give the depthwise kernels arrays whose groups are
  // adjacent.
  In padded(const In& x, const Dims& low, const Dims& high) const {
    if (methods_.depthwise)
      return merge_groups(padder_.padded(split_groups(x, w_.groups), low, high, true), rank_ + 2);
    if (stages_input() && low == no_padding_ && high == no_padding_) return x;
    return padder_.padded(x, low, high, has_channels_last(x.layout));
  }
  In arranged(const In& weights) const {
    if (!methods_.depthwise) return weights;
    return with_first_two_swapped(
        padded(with_first_two_swapped(weights), no_padding_, no_padding_));
  }
  Out output_for(const Out& result) const {
    if (!methods_.depthwise) return result;
    const Out grouped = split_groups(result, w_.groups);
    return padder_.output_for(grouped, grouped.layout.shape);
  }
  void copy_out(const Out& output, const Out& result) const {
    if (methods_.depthwise) padder_.copy_out(output, split_groups(result, w_.groups));
  }

  // A window is one group's input channels and the taps. Gives it in each of the two arrays.
  std::pair<Axes, Axes> window(const Strided& input, const Strided& weights) const {
    Axes in_input{{weights.shape[1]}, {input.strides[1]}};
    Axes in_weights{{weights.shape[1]}, {weights.strides[1]}};
    for (size_t d = 0; d < rank_; ++d) {
      append_axis(in_input, weights.shape[d + 2], input.strides[d + 2] * w_.dilation[d]);
      append_axis(in_weights, weights.shape[d + 2], weights.strides[d + 2]);
    }
    // Weights are packed quickest in their own order, which matters unless they stay packed. The
    // input is staged quickest in its own.
    const bool has_packed_weights =
        frame_.weights != nullptr && frame_.weights->may_be_kept() && has_channels_last(input);
    stages_input() || has_packed_weights ? sort_like(in_weights, in_input)
                                         : sort_like(in_input, in_weights);
    return {in_input, in_weights};
  }

  // Rows are the phase's positions, columns are input channels, and K is the output
  // channels and the taps that reach the phase. `low` is the padding before `gradient`.
  ImplicitGemm phase(int64_t number, const Strided& gradient, const Dims& low,
                     const Strided& weights, const Strided& out) const {
    const int64_t outputs = weights.shape[0] / w_.groups;
    const int64_t inputs = weights.shape[1];
    ImplicitGemm gemm{.x = {.free = {{out.shape[0]}, {gradient.strides[0]}},
                            .k = {{outputs}, {gradient.strides[1]}},
                            .result = {{out.shape[0]}, {out.strides[0]}},
                            .group_stride = outputs * gradient.strides[1]},
                      .y = {.free = {{inputs}, {weights.strides[1]}},
                            .k = {{outputs}, {weights.strides[0]}},
                            .result = {{inputs}, {out.strides[1]}},
                            .group_stride = outputs * weights.strides[0]},
                      .groups = w_.groups,
                      .result_group_stride = inputs * out.strides[1]};
    for (size_t d = 0; d < rank_; number /= w_.stride[d++]) {
      const int64_t stride = w_.stride[d];
      const int64_t start = number % stride;
      const int64_t count = std::max<int64_t>(ceil_div(out.shape[d + 2] - start, stride), 0);
      // A tap reaches position `start` from the window that begins here, if any does.
      const auto window_start = [&](int64_t tap) {
        return start + w_.padding[d] - tap * w_.dilation[d];
      };
      int64_t first_tap = 0;
      while (first_tap < weights.shape[d + 2] && window_start(first_tap) % stride != 0) ++first_tap;
      const int64_t tap_step = stride / std::gcd(stride, w_.dilation[d]);
      const int64_t taps = ceil_div(weights.shape[d + 2] - first_tap, tap_step);
      append_axis(gemm.x.free, count, gradient.strides[d + 2]);
      append_axis(gemm.x.result, count, out.strides[d + 2] * stride);
      // Later taps reach it from earlier windows.
      append_axis(gemm.x.k, taps, -gradient.strides[d + 2] * (tap_step * w_.dilation[d] / stride));
      append_axis(gemm.y.k, taps, weights.strides[d + 2] * tap_step);
      gemm.x.free.offset += (window_start(first_tap) / stride + low[d]) * gradient.strides[d + 2];
      gemm.x.result.offset += start * out.strides[d + 2];
      gemm.y.k.offset += first_tap * weights.strides[d + 2];
    }
    if (stages_input()) sort_like(gemm.y.k, gemm.x.k);
    return gemm;
  }

  // Gives every element of a dense array its channel's bias, or zero.
  void fill_with_bias(const Out& out, const T* bias) const {
    const Strided& layout = out.layout;
    // Only a transposed convolution has a bias here, and none of those is depthwise.
    if (methods_.depthwise) {
      std::fill_n(out.data, layout.shape[0] * layout.strides[0], T(0));
      return;
    }
    // This many adjacent elements have the same channel.
    const int64_t length = layout.shape[1] == 1 ? ir::product(layout.shape) : layout.strides[1];
    const auto fill = [&](int64_t start, int64_t end) {
      if (bias == nullptr) {
        std::memset(out.data + start * length, 0, (end - start) * length * sizeof(T));
        return;
      }
      for (int64_t i = start; i < end; ++i)
        std::fill_n(out.data + i * length, length, bias[i % layout.shape[1]]);
    };
    run_ranges(threads_, ir::product(layout.shape) / length,
               kFillWorkPerElement * static_cast<double>(length), fill);
  }

  const ir::WindowAttrs& w_;
  size_t rank_;  // of space
  Dims no_padding_;
  const Methods& methods_;
  const Routine::Frame& frame_;
  const Threads& threads_;
  Padder<T> padder_;
};

bool is_depthwise(const ir::WindowAttrs& w, const ArrayType& weights) {
  const int64_t channels = std::max(weights.shape[0] / w.groups, weights.shape[1]);
  return kDepthwiseGroupsPerChannel * channels <= w.groups && channels <= kMaxDepthwiseChannels &&
         !w.transposed;
}

Methods methods_for(const ir::WindowAttrs& w, const ArrayType& weights, const Dims& input,
                    bool sizes_vary, RoutineCache& cache, const Threads& threads) {
  Methods methods{cache.routines<Transposer>(weights.dtype)};
  if (is_depthwise(w, weights)) {
    methods.depthwise = cache.routines<DepthwiseKernels>(weights.dtype);
    return methods;
  }
  gemm::Types types = gemm::Types::all(weights.dtype);
  types.is_implicit = true;
  methods.gemm = std::make_shared<const gemm::Plan>(types, cache);
  // Winograd's method may suit a later size, which must compile nothing.
  if (sizes_vary && weights.dtype == ir::DType::F32)
    cache.routines<WinogradTransforms>(weights.dtype);
  if (Winograd::suits(w, weights, input)) {
    methods.winograd = {w.padding, methods.gemm, cache.routines<WinogradTransforms>(weights.dtype),
                        &threads};
  }
  return methods;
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

// A Convolution or ConvolutionBackward node, ready to run.
template <class T>
struct Prepared {
  void operator()(const Routine::Frame& frame) const {
    if (frame.weights != nullptr && (methods.depthwise || methods.winograd)) frame.weights->load();
    const auto operand = [&](size_t i) {
      return Array<const T>{reinterpret_cast<const T*>(frame.operands[i]),
                            {operands[i].shape, operands[i].strides},
                            nullptr,
                            i == 1 ? frame.weights : nullptr};
    };
    size_t written = 0;
    const auto next_result = [&] {
      const size_t i = written++;
      return Array<T>{reinterpret_cast<T*>(frame.results[i]), results[i]};
    };
    const Convolver<T> convolver(w, methods, frame, *threads);
    const auto along = w.transposed ? &Convolver<T>::input_gradient : &Convolver<T>::forward;
    const auto against = w.transposed ? &Convolver<T>::forward : &Convolver<T>::input_gradient;
    if (is_forward) {
      const T* const bias = operands.size() == 3 ? operand(2).data : nullptr;
      return (convolver.*along)(operand(0), operand(1), bias, next_result());
    }
    // The operands are now the output's gradient, the input and the weights.
    if ((w.wanted & 1) != 0) (convolver.*against)(operand(0), operand(2), nullptr, next_result());
    if ((w.wanted & 2) != 0) {
      convolver.weight_gradient(operand(w.transposed ? 0 : 1), operand(w.transposed ? 1 : 0),
                                next_result());
    }
  }

  ir::WindowAttrs w;
  bool is_forward;
  std::vector<ArrayType> operands;
  std::vector<Strided> results;
  Methods methods;
  const Threads* threads;
};

}  // namespace

bool can_convolve(const ir::Node& node, const std::vector<ArrayType>& operands) {
  const bool is_forward = node.prim == ir::Prim::Convolution;
  if (!is_forward && node.prim != ir::Prim::ConvolutionBackward) return false;
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  const ArrayType& weights = operands[is_forward ? 1 : 2];
  const bool bias_is_contiguous = !is_forward || operands.size() == 2 ||
                                  operands[2].strides[0] == 1 || operands[2].shape[0] == 1;
  return bias_is_contiguous && !(is_depthwise(w, weights) && is_half(weights.dtype));
}

bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands) {
  if (!can_convolve(node, operands)) return false;
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  const ArrayType& weights = operands[node.prim == ir::Prim::Convolution ? 1 : 2];
  return w.groups == 1 || is_depthwise(w, weights) ||
         std::min(weights.shape[0] / w.groups, weights.shape[1]) >= kMinChannels;
}

Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, bool sizes_vary,
                            RoutineCache& kernels, const Threads& threads) {
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  const bool is_forward = node.prim == ir::Prim::Convolution;
  const ArrayType& weights = operands[is_forward ? 1 : 2];
  std::vector<Strided> layouts;
  for (const ir::Type& type : results)
    layouts.push_back(ir::transposed(type.shape, ir::inverse(w.order(type.rank()))));
  const Methods methods = methods_for(w, weights, operands[0].shape, sizes_vary, kernels, threads);
  const Dims& other_side = is_forward ? layouts[0].shape : operands[1].shape;
  const int64_t scratch_bytes =
      scratch_elements(w, weights.shape, {operands[0].shape, other_side}, threads.count()) *
      size_of(weights.dtype);
  const int64_t work = ir::product(other_side) * ir::product(weights.shape) / weights.shape[0] /
                       methods.transposer->lanes;
  const auto routine_for = [&]<class T>(T) {
    return Routine{Prepared<T>{w, is_forward, operands, layouts, methods, &threads}, scratch_bytes,
                   work};
  };
  if (is_half(weights.dtype)) return routine_for(uint16_t{});
  return weights.dtype == ir::DType::F32 ? routine_for(float{}) : routine_for(double{});
}

}  // namespace tarry::cpu
