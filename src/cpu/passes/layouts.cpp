// A value is permuted if it is stored with its dimensions in another order than the graph gave it.
//
// The analysis supposes that every convolution permutes its result to channels last, and follows
// the values that would then be permuted too. Permuted values that meet in a node form a group.
// Each group sums its gain: the transposing that convolutions are spared, less the strided reads
// that other nodes get. Then the groups with a positive gain are rewritten.
#include "cpu/passes/passes.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "cpu/ops/conv/winograd.h"
#include "cpu/ops/routines.h"
#include "cpu/passes/rewrite.h"
#include "ir/choices.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Expr;
using ir::Family;
using ir::laid_out;
using ir::Node;
using ir::Prim;
using ir::Strided;
using ir::ValueId;

// Gains and costs for each element. The unit is the transposing that Winograd's method is spared.
constexpr double kWinogradGain = 1;
constexpr double kDepthwiseGain = 2;
constexpr double kHalfGain = 3;       // 16-bit results are otherwise stored an element at a time
constexpr double kDirectGain = 0.25;  // general tiles read any layout, and only store faster
constexpr double kGatheringCost = 3;
// A sum over each channel of a channels-last image goes through all of the image at once. So a
// second pass, as in a norm, no longer finds its data in the cache.
constexpr double kReducingCost = 0.5;
// Fewer channels do not fill a vector.
constexpr int64_t kMinChannels = 16;

// The dimensions in the order of memory, outermost first. Extents of 1 come first of all, and a
// broadcast dimension stays just before the one that follows it.
Dims order_of(const Strided& layout) {
  Dims strides = layout.strides;
  int64_t next = 0;
  for (size_t d = strides.size(); d-- > 0;) {
    if (layout.shape[d] == 1)
      strides[d] = std::numeric_limits<int64_t>::max();
    else
      next = strides[d] = strides[d] == 0 ? next : strides[d];
  }
  return ir::memory_order(strides);
}

double distinct_elements(const Strided& layout) {
  double count = 1;
  for (size_t d = 0; d < layout.shape.size(); ++d)
    count *= layout.strides[d] == 0 ? 1 : static_cast<double>(layout.shape[d]);
  return count;
}

// How many elements of `x` need a gather if it is read in the memory order of `loop`. Strides of up
// to 2 need none.
double gathered(const Strided& x, const Strided& loop) {
  if (x.shape.empty()) return 0;
  const int64_t inner = order_of(loop).back();
  return x.strides[inner] <= 2 || x.shape[inner] == 1 ? 0 : distinct_elements(x);
}

Dims channels_last(int rank) { return ir::WindowAttrs{.channels_last = true}.order(rank); }

bool is_convolution(const Node& node) {
  return node.prim == Prim::Convolution || node.prim == Prim::ConvolutionBackward;
}

class LayoutAnalysis {
 public:
  explicit LayoutAnalysis(const ir::Graph& graph)
      : graph_(graph),
        permuted_(graph.values.size()),
        parent_(graph.values.size()),
        gain_(graph.values.size()) {
    std::iota(parent_.begin(), parent_.end(), 0);
    for (const Node& node : graph.nodes) visit(node);
    for (ValueId output : graph.outputs) charge_for_original_order(output);
  }

  // A view stores nothing, and simply follows its base.
  bool should_permute(const Node& node) {
    return node.result_count > 0 && permuted_[node.result] && node.prim != Prim::View &&
           ir::choose(gain_[group_of(node.result)] > 0);
  }

  // How the value would lie if its group were rewritten.
  Strided layout(ValueId value) const {
    const std::optional<Strided>& permuted = permuted_[value];
    return permuted ? *permuted : original(value);
  }

 private:
  // Groups are a union-find forest.
  ValueId group_of(ValueId value) {
    while (parent_[value] != value) value = parent_[value] = parent_[parent_[value]];
    return value;
  }

  // Also joins its group with those of the permuted `sources`.
  void mark_permuted(ValueId value, Strided layout, std::span<const ValueId> sources) {
    permuted_[value] = std::move(layout);
    for (ValueId source : sources) {
      const ValueId from = group_of(source);
      const ValueId to = group_of(value);
      if (!permuted_[source] || from == to) continue;
      gain_[from] += gain_[to];
      parent_[to] = from;
    }
  }

  Strided original(ValueId value) const {
    const Node& node = graph_.producer(value);
    const Dims& shape = graph_.type(value).shape;
    if (node.prim == Prim::Undefined) return {shape, Dims(shape.size())};
    return node.prim == Prim::View ? graph_.region(node)
                                   : Strided{shape, ir::row_major_strides(shape)};
  }

  // For a use that reads the value in row-major order whatever its layout.
  void charge_for_original_order(ValueId value) {
    if (!permuted_[value]) return;
    const Dims& shape = graph_.type(value).shape;
    const Strided loop{shape, ir::row_major_strides(shape)};
    gain_[group_of(value)] +=
        kGatheringCost * (gathered(original(value), loop) - gathered(layout(value), loop));
  }

  void visit(const Node& node) {
    if (is_convolution(node) && is_own_convolution(node)) return visit_convolution(node);
    // A matmul takes any strides at no cost.
    if (std::ranges::none_of(node.operands, [&](ValueId x) { return permuted_[x].has_value(); }) ||
        node.prim == Prim::Matmul || propagate(node)) {
      return;
    }
    for (ValueId operand : node.operands) charge_for_original_order(operand);
  }

  bool is_own_convolution(const Node& node) const {
    std::vector<ArrayType> types;
    for (ValueId x : node.operands)
      types.push_back({graph_.type(x).dtype, graph_.type(x).shape, original(x).strides});
    return has_own_convolution(node, types);
  }

  double gain_per_element(const Node& node, const ir::WindowAttrs& w, const Dims& weights) const {
    if (is_half(graph_.type(node.result).dtype)) return kHalfGain;
    if (w.groups > 1 && weights[0] * weights[1] == w.groups) return kDepthwiseGain;
    if (Winograd::suits(w, {graph_.type(node.result).dtype, weights},
                        graph_.type(node.operands[0]).shape))
      return kWinogradGain;
    const bool fills_vectors = weights[0] / w.groups % kMinChannels == 0;
    return fills_vectors ? kDirectGain : 0;
  }

  void visit_convolution(const Node& node) {
    const auto w = ir::WindowAttrs::unpack(node.attrs);
    const int images = node.prim == Prim::Convolution ? 1 : 2;  // the operands before the weights
    const double rate = gain_per_element(node, w, graph_.type(node.operands[images]).shape);
    const auto credit = [&](ValueId image) {
      const int change = int{layout(image).strides[1] == 1} - int{original(image).strides[1] == 1};
      if (permuted_[image])
        gain_[group_of(image)] += rate * change * distinct_elements(original(image));
    };
    for (int i = 0; i < images; ++i) credit(node.operands[i]);
    const ir::Type& type = graph_.type(node.result);
    const bool gives_image = node.prim == Prim::Convolution || (w.wanted & 1) != 0;
    const bool is_one_pixel = type.numel() == type.shape[0] * type.shape[1];
    if (w.channels_last || !gives_image || type.shape[1] < kMinChannels || is_one_pixel) return;
    mark_permuted(node.result, laid_out(type.shape, channels_last(type.rank())), {});
    credit(node.result);
  }

  // Returns whether the node can take its operands permuted. If so, its results are permuted too.
  bool propagate(const Node& node) {
    const ValueId x = node.operands[0];
    const Dims& shape = graph_.type(node.result).shape;
    if (node.prim == Prim::View) {
      if (ir::Graph::shift(node) != ir::kNoValue) return false;
      ir::Composition both = compose(graph_.region(node), layout(x));
      if (both.outcome == ir::Composition::Affine)
        mark_permuted(node.result, std::move(both.result), node.operands);
      return both.outcome == ir::Composition::Affine;
    }
    if (node.prim == Prim::MaxPool || node.prim == Prim::MaxPoolBackward) {
      const Strided image = layout(node.operands[node.prim == Prim::MaxPool ? 0 : 1]);
      // In three dimensions, the library is slower with the channels last.
      if (ir::WindowAttrs::unpack(node.attrs).channels_last || image.strides[1] != 1 ||
          shape.size() != 4)
        return false;
      for (int i = 0; i < node.result_count; ++i)
        mark_permuted(node.result + i, laid_out(shape, channels_last(4)), node.operands);
      return true;
    }
    const bool loops = node.family() == Family::Pointwise || node.family() == Family::Reduction ||
                       node.prim == Prim::Gather || node.prim == Prim::Write;
    return loops && propagate_through_loop(node);
  }

  // The loop takes the memory order of its largest permuted operand.
  bool propagate_through_loop(const Node& node) {
    const Dims& shape = graph_.type(node.result).shape;
    const Strided lead = layout(std::ranges::max(node.operands, {}, [&](ValueId x) {
      return permuted_[x] ? distinct_elements(layout(x)) : 0;
    }));
    if (lead.shape.size() != shape.size() || shape.empty()) return false;
    const Dims order = order_of(lead);
    const Strided result = laid_out(shape, order);
    if (node.prim == Prim::Write &&
        (ir::Graph::shift(node) != ir::kNoValue ||
         graph_.type(node.operands[1]).rank() != std::ssize(shape) ||
         compose(graph_.region(node), result).outcome != ir::Composition::Affine)) {
      return false;
    }
    double change = 0;
    for (ValueId x : node.operands) {
      const Dims& own = graph_.type(x).shape;
      if (own.empty()) continue;
      change += kGatheringCost * (gathered(original(x), {own, ir::row_major_strides(own)}) -
                                  gathered(layout(x), laid_out(own, order)));
    }
    const int64_t inner = order.back();
    // An innermost loop that is shorter than a vector is as bad as a gather.
    if (lead.shape[inner] < kMinChannels && lead.shape[inner] > 1)
      change -= kGatheringCost * distinct_elements(lead);
    if (node.family() == Family::Reduction && node.attrs != Dims{inner})
      change -= kReducingCost * distinct_elements(lead);
    mark_permuted(node.result, result, node.operands);
    gain_[group_of(node.result)] += change;
    return true;
  }

  const ir::Graph& graph_;
  std::vector<std::optional<Strided>> permuted_;  // by value: its new layout, if it has one
  std::vector<ValueId> parent_;
  std::vector<double> gain_;  // by the root of each group
};

// For a convolution or a pooling. This and `permute_loop` return views that have the original order
// of dimensions, so that the users of the results need not change.
std::vector<Expr> permute_windowed(const ir::Graph& graph, const Node& node,
                                   const std::vector<Expr>& operands) {
  const auto add = [&](const ir::WindowAttrs& w, std::vector<ir::Type> types) {
    const Dims order = w.order(types[0].rank());
    for (ir::Type& type : types) type.shape = ir::permuted(type.shape, order);
    std::vector<Expr> values = ir::apply(node.prim, operands, types, w.pack());
    for (Expr& value : values) value = value.permute(ir::inverse(order));
    return values;
  };
  auto w = ir::WindowAttrs::unpack(node.attrs);
  w.channels_last = true;
  const std::vector<ir::Type> types = graph.result_types(node);
  if (node.prim != Prim::ConvolutionBackward || types.size() == 1) return add(w, types);
  // The weights' gradient must keep the weights' layout, so it becomes a node of its own.
  w.wanted = 1;
  const Expr image = add(w, {types[0]})[0];
  w.wanted = 2;
  w.channels_last = false;
  return {image, add(w, {types[1]})[0]};
}

Expr permute_loop(const ir::Graph& graph, const Node& node, std::vector<Expr> operands,
                  const Dims& order) {
  ir::Builder& builder = operands[0].builder();
  const Dims back = ir::inverse(order);
  const ir::Type& type = graph.type(node.result);
  for (Expr& x : operands) {
    if (builder.graph().producer(x.id()).prim == Prim::Undefined && x.rank() > 0)
      x = {builder, builder.add(Prim::Undefined, {}, {x.dtype(), ir::permuted(x.shape(), order)})};
    else if (x.rank() > 0)
      x = x.permute(order);
  }
  if (node.prim == Prim::Write) {
    const Strided region = compose(graph.region(node), laid_out(type.shape, order)).result;
    const Strided permuted{ir::permuted(region.shape, order), ir::permuted(region.strides, order),
                           region.offset};
    return Expr(builder, builder.write(operands[0].id(), operands[1].id(), permuted)).permute(back);
  }
  Dims dims = ir::permuted(back, node.attrs);
  std::ranges::sort(dims);
  return ir::apply(node.prim, operands, {{type.dtype, ir::permuted(type.shape, order)}}, dims)[0]
      .permute(back);
}

}  // namespace

ir::Graph carry_channels_last(ir::Graph graph) {
  if (std::ranges::none_of(graph.nodes, is_convolution)) return graph;
  LayoutAnalysis analysis(graph);
  return rewrite(
      graph, [&](const Node& node) { return analysis.should_permute(node); },
      [&](const Node& node, const std::vector<Expr>& operands) {
        return node.family() == Family::Library
                   ? permute_windowed(graph, node, operands)
                   : std::vector{permute_loop(graph, node, operands,
                                              order_of(analysis.layout(node.result)))};
      });
}

}  // namespace tarry::cpu
