#include "cpu/passes/passes.h"

#include "cpu/ops/conv/winograd.h"
#include "cpu/ops/routines.h"
#include "cpu/passes/rewrite.h"
#include "ir/choices.h"

namespace tarry::cpu {
namespace {

using ir::DType;
using ir::Expr;
using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

std::vector<ArrayType> layouts_of(const Graph& graph, const Node& node) {
  std::vector<ArrayType> layouts;
  for (ValueId x : node.operands)
    layouts.push_back({graph.type(x).dtype, graph.type(x).shape, strides_of(graph, x)});
  return layouts;
}

// Widens `x` in the order of its memory, and before any broadcast, so that the copy is cheap.
Expr widened(const Expr& x) {
  const Expr distinct = x.unexpanded();
  const ir::Dims order = ir::memory_order(strides_of(x.builder().graph(), distinct.id()));
  return distinct.permute(order).widen().permute(ir::inverse(order)).expand(x.shape());
}

// If `x` is a float32 input rounded, or a view of that: what was rounded. Otherwise kNoValue.
ValueId unrounded_input(const Graph& graph, ValueId x) {
  const auto base_of = [&](ValueId value) {
    const Node& node = graph.producer(value);
    return node.prim == Prim::View ? node.operands[0] : value;
  };
  const Node& cast = graph.producer(base_of(x));
  if (cast.prim != Prim::Convert) return ir::kNoValue;
  const ValueId source = graph.strip_aliases(cast.operands[0]);
  const bool suits =
      graph.type(source).dtype == DType::F32 && graph.producer(source).prim == Prim::Input;
  return suits ? cast.operands[0] : ir::kNoValue;
}

bool has_odd_bias(const Graph& graph, const Node& matmul) {
  return matmul.operands.size() == 3 && !has_contiguous_rows(graph, matmul.operands[2]);
}

Expr adapt_matmul(const ir::Type& type, std::vector<Expr> x) {
  ir::Builder& builder = x[0].builder();
  const Graph& graph = builder.graph();
  if (const ValueId source = unrounded_input(graph, x[1].id()); source != ir::kNoValue) {
    const Node& view = graph.producer(x[1].id());
    x[1] = {builder, view.prim == Prim::View
                         ? builder.view(source, graph.region(view), Graph::shift(view))
                         : source};
  }
  if (x.size() == 2 || has_contiguous_rows(graph, x[2].id()))
    return apply(Prim::Matmul, x, {type})[0];
  const Expr sums = apply(Prim::Matmul, {x[0], x[1]}, {{DType::F32, type.shape}})[0];
  return (sums + x[2].widen()).to(type.dtype);
}

// Only where 16-bit floats are multiplied as float32 anyway. A widened image can use Winograd's
// method, and one of few channels is read in place instead of being staged in short pieces.
bool is_quicker_widened(const Graph& graph, const Node& node, const Target& target) {
  constexpr int64_t kFewChannels = 4;
  constexpr int64_t kMinPositions = 128;  // to repay the widening of the weights
  const ir::Type& x = graph.type(node.operands[0]);
  const ir::Dims& weights = graph.type(node.operands[node.prim == Prim::Convolution ? 1 : 2]).shape;
  return graph.sizes == ir::Sizes::Fixed && x.numel() >= kMinPositions * x.shape[1] &&
         gemm::find_native_kernel(target, x.dtype) == nullptr &&
         (weights[1] <= kFewChannels ||
          Winograd::suits(ir::WindowAttrs::unpack(node.attrs), {DType::F32, weights}, x.shape));
}

std::vector<Expr> widen_convolution(const Node& node, std::vector<ir::Type> types,
                                    std::vector<Expr> x) {
  const DType dtype = types[0].dtype;
  for (Expr& operand : x) operand = widened(operand);
  for (ir::Type& type : types) type.dtype = DType::F32;
  std::vector<Expr> results = apply(node.prim, x, std::move(types), node.attrs);
  for (Expr& result : results) result = result.to(dtype);
  return results;
}

}  // namespace

Graph adapt_half_matmuls(Graph graph, const Target& target) {
  const auto applies = [&](const Node& node) {
    if (node.family() != ir::Family::Library || !is_half(graph.type(node.operands[0]).dtype))
      return false;
    switch (node.prim) {
      case Prim::Matmul:
        return has_odd_bias(graph, node) ||
               unrounded_input(graph, node.operands[1]) != ir::kNoValue;
      case Prim::Convolution:
      case Prim::ConvolutionBackward:
        return !has_own_convolution(node, layouts_of(graph, node)) ||
               ir::choose(is_quicker_widened(graph, node, target));
      case Prim::Attention:
      case Prim::AttentionBackward:
        return has_mask(node) && is_half(graph.type(node.operands.back()).dtype);
      case Prim::RaggedAttention: return is_half(graph.type(node.operands.back()).dtype);
      default: return false;
    }
  };
  return rewrite(graph, applies, [&](const Node& node, std::vector<Expr> x) {
    if (node.prim == Prim::Matmul)
      return std::vector{adapt_matmul(graph.type(node.result), std::move(x))};
    if (node.prim == Prim::Convolution || node.prim == Prim::ConvolutionBackward)
      return widen_convolution(node, graph.result_types(node), std::move(x));
    x.back() = widened(x.back());
    return apply(node.prim, x, graph.result_types(node), node.attrs);
  });
}

}  // namespace tarry::cpu
