// A first pass supposes that every convolution leaves its channels last, and follows the values
// that would then lie in another order. Those that meet form a group, with an account of the
// transposing that this saves and causes. A second pass rewrites the groups that gain.
#include "cpu/passes/layouts.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "cpu/ops/conv/convolution.h"
#include "cpu/ops/conv/winograd.h"
#include "cpu/passes/rewrite.h"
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

// For each element, relative to the transposing that Winograd's method does.
constexpr double kDepthwiseGain = 2;
constexpr double kDirectGain = 0.25;
constexpr double kGatheringCost = 3;
// A sum over an image then walks across its rows, and finds little of it in the cache again.
constexpr double kReducingCost = 0.5;
constexpr int64_t kMinChannels = 16;

// Dimensions from the outermost. One that repeats goes with the next.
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

// How many elements of `x` a loop in the order of `loop` would have to gather.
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
        turned_(graph.values.size()),
        leader_(graph.values.size()),
        gain_(graph.values.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
    for (const Node& node : graph.nodes) visit(node);
    for (ValueId output : graph.outputs) leave(output);
  }

  // Whether its results are to be stored in another order.
  bool turns(const Node& node) {
    return node.result_count > 0 && turned_[node.result] && node.prim != Prim::View &&
           gain_[group_of(node.result)] > 0;
  }

  Strided layout(ValueId value) const {
    const std::optional<Strided>& turned = turned_[value];
    return turned ? *turned : plain(value);
  }

 private:
  ValueId group_of(ValueId value) {
    while (leader_[value] != value) value = leader_[value] = leader_[leader_[value]];
    return value;
  }

  void turn(ValueId value, Strided layout, std::span<const ValueId> sources) {
    turned_[value] = std::move(layout);
    for (ValueId source : sources) {
      const ValueId from = group_of(source);
      const ValueId to = group_of(value);
      if (!turned_[source] || from == to) continue;
      gain_[from] += gain_[to];
      leader_[to] = from;
    }
  }

  Strided plain(ValueId value) const {
    const Node& node = graph_.producer(value);
    const Dims& shape = graph_.type(value).shape;
    if (node.prim == Prim::Undefined) return {shape, Dims(shape.size())};
    return node.prim == Prim::View ? graph_.region(node)
                                   : Strided{shape, ir::row_major_strides(shape)};
  }

  // For a use that needs it as it was.
  void leave(ValueId value) {
    if (!turned_[value]) return;
    const Dims& shape = graph_.type(value).shape;
    const Strided loop{shape, ir::row_major_strides(shape)};
    gain_[group_of(value)] +=
        kGatheringCost * (gathered(plain(value), loop) - gathered(layout(value), loop));
  }

  void visit(const Node& node) {
    if (is_convolution(node) && is_ours(node)) return convolution(node);
    if (std::ranges::none_of(node.operands, [&](ValueId x) { return turned_[x].has_value(); }) ||
        node.prim == Prim::Matmul || follow(node)) {
      return;
    }
    for (ValueId operand : node.operands) leave(operand);
  }

  bool is_ours(const Node& node) const {
    std::vector<ArrayType> types;
    for (ValueId x : node.operands)
      types.push_back({graph_.type(x).dtype, graph_.type(x).shape, plain(x).strides});
    return has_own_convolution(node, types);
  }

  void convolution(const Node& node) {
    const auto w = ir::WindowAttrs::unpack(node.attrs);
    const int images = node.prim == Prim::Convolution ? 1 : 2;
    const Dims& kernel = graph_.type(node.operands[images]).shape;
    const bool fills_vectors = kernel[0] / w.groups % kMinChannels == 0;
    const double rate = kernel[0] * kernel[1] == w.groups && w.groups > 1 ? kDepthwiseGain
                        : Winograd::suits(w, {graph_.type(node.result).dtype, kernel},
                                          graph_.type(node.operands[0]).shape)
                            ? 1
                        : fills_vectors ? kDirectGain
                                        : 0;
    const auto credit = [&](ValueId image) {
      const int change = int{layout(image).strides[1] == 1} - int{plain(image).strides[1] == 1};
      if (turned_[image]) gain_[group_of(image)] += rate * change * distinct_elements(plain(image));
    };
    for (int i = 0; i < images; ++i) credit(node.operands[i]);
    const ir::Type& type = graph_.type(node.result);
    if (w.channels_last || (images == 2 && (w.wanted & 1) == 0) || type.shape[1] < kMinChannels ||
        type.numel() == type.shape[0] * type.shape[1]) {
      return;
    }
    turn(node.result, laid_out(type.shape, channels_last(type.rank())), {});
    credit(node.result);
  }

  // Whether the node can take its operands as they would lie.
  bool follow(const Node& node) {
    const ValueId x = node.operands[0];
    const Dims& shape = graph_.type(node.result).shape;
    if (node.prim == Prim::View) {
      if (ir::Graph::shift(node) != ir::kNoValue) return false;
      ir::Composition both = compose(graph_.region(node), layout(x));
      if (both.outcome == ir::Composition::Affine)
        turn(node.result, std::move(both.result), node.operands);
      return both.outcome == ir::Composition::Affine;
    }
    if (node.prim == Prim::MaxPool || node.prim == Prim::MaxPoolBackward) {
      const Strided image = layout(node.operands[node.prim == Prim::MaxPool ? 0 : 1]);
      // In three dimensions, the library is slower with the channels last.
      if (ir::WindowAttrs::unpack(node.attrs).channels_last || image.strides[1] != 1 ||
          shape.size() != 4)
        return false;
      for (int i = 0; i < node.result_count; ++i)
        turn(node.result + i, laid_out(shape, channels_last(4)), node.operands);
      return true;
    }
    const bool loops = node.family() == Family::Pointwise || node.family() == Family::Reduction ||
                       node.prim == Prim::Gather || node.prim == Prim::Write;
    return loops && follow_loop(node);
  }

  // The loop goes in the order of its largest operand that was turned.
  bool follow_loop(const Node& node) {
    const Dims& shape = graph_.type(node.result).shape;
    const Strided lead = layout(std::ranges::max(node.operands, {}, [&](ValueId x) {
      return turned_[x] ? distinct_elements(layout(x)) : 0;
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
      change += kGatheringCost * (gathered(plain(x), {own, ir::row_major_strides(own)}) -
                                  gathered(layout(x), laid_out(own, order)));
    }
    const int64_t inner = order.back();
    if (lead.shape[inner] < kMinChannels && lead.shape[inner] > 1)
      change -= kGatheringCost * distinct_elements(lead);
    if (node.family() == Family::Reduction && node.attrs != Dims{inner})
      change -= kReducingCost * distinct_elements(lead);
    turn(node.result, result, node.operands);
    gain_[group_of(node.result)] += change;
    return true;
  }

  const ir::Graph& graph_;
  std::vector<std::optional<Strided>> turned_;  // by value: how it would lie
  std::vector<ValueId> leader_;
  std::vector<double> gain_;  // by leader
};

// This and the next give the results as views in their old order.
std::vector<Expr> turn_windows(const ir::Graph& graph, const Node& node,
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
  // The gradient of the weights stays as they are.
  w.wanted = 1;
  const Expr image = add(w, {types[0]})[0];
  w.wanted = 2;
  w.channels_last = false;
  return {image, add(w, {types[1]})[0]};
}

Expr turn_loop(const ir::Graph& graph, const Node& node, std::vector<Expr> operands,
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
    const Strided turned{ir::permuted(region.shape, order), ir::permuted(region.strides, order),
                         region.offset};
    return Expr(builder, builder.write(operands[0].id(), operands[1].id(), turned)).permute(back);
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
      graph, [&](const Node& node) { return analysis.turns(node); },
      [&](const Node& node, const std::vector<Expr>& operands) {
        return node.family() == Family::Library
                   ? turn_windows(graph, node, operands)
                   : std::vector{
                         turn_loop(graph, node, operands, order_of(analysis.layout(node.result)))};
      });
}

}  // namespace tarry::cpu
