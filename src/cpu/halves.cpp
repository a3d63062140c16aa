#include "cpu/halves.h"

#include <algorithm>

#include "cpu/matmul.h"
#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry::cpu {
namespace {

using ir::Expr;

ArrayType layout_of(const Expr& x) {
  const ir::Graph& graph = x.builder().graph();
  const ir::Node& node = graph.producer(x.id());
  return {
      x.dtype(), x.shape(),
      node.prim == ir::Prim::View ? graph.region(node).strides : ir::row_major_strides(x.shape())};
}

// In the order in which it lies in memory, and without its repeats.
Expr widened(const Expr& x) {
  const Expr distinct = x.unexpanded();
  const ir::Dims order = ir::memory_order(layout_of(distinct).strides);
  return distinct.permute(order).widen().permute(ir::inverse(order)).expand(x.shape());
}

}  // namespace

ir::Graph widen_products(ir::Graph graph, const Target& target) {
  const auto applies = [&](const ir::Node& node) {
    return node.prim == ir::Prim::Matmul && is_half(graph.type(node.result).dtype);
  };
  if (std::ranges::none_of(graph.nodes, applies)) return graph;

  ir::Builder builder;
  auto outputs = builder.import(graph, [&](const ir::Node& node, const auto& operands) {
    builder.set_origin(node.origin);
    if (!applies(node)) return ir::kNoValue;
    const ir::Type& type = graph.type(node.result);
    const Expr a = Expr(builder, operands[0]).widen();
    const Expr b(builder, operands[1]);
    const bool streams = streams_matmul(layout_of(a), layout_of(b), target);
    if (!streams && type.dtype == ir::DType::BF16 && target.multiplies_bfloat16)
      return ir::kNoValue;
    Expr product =
        ir::apply(ir::Prim::Matmul, {a, streams ? b : widened(b)}, {{a.dtype(), type.shape}})[0];
    if (operands.size() == 3) product = product + Expr(builder, operands[2]).widen();
    return product.to(type.dtype).id();
  });
  ir::Graph rewritten = ir::remove_dead_code(std::move(builder).finish(outputs));
  rewritten.sizes = graph.sizes;
  return rewritten;
}

}  // namespace tarry::cpu
