#include "cpu/passes/half_precision.h"

#include "cpu/ops/matmul/matmul.h"
#include "cpu/passes/rewrite.h"

namespace tarry::cpu {
namespace {

using ir::Expr;
using ir::Prim;

ArrayType layout_of(const Expr& x) {
  const ir::Graph& graph = x.builder().graph();
  const ir::Node& node = graph.producer(x.id());
  return {
      x.dtype(), x.shape(),
      node.prim == ir::Prim::View ? graph.region(node).strides : ir::row_major_strides(x.shape())};
}

// Widens `x` in the order of its memory, and before any broadcast, so that the copy is cheap.
Expr widened(const Expr& x) {
  const Expr distinct = x.unexpanded();
  const ir::Dims order = ir::memory_order(layout_of(distinct).strides);
  return distinct.permute(order).widen().permute(ir::inverse(order)).expand(x.shape());
}

}  // namespace

ir::Graph widen_products(ir::Graph graph, const Target& target) {
  const auto applies = [&](const ir::Node& node) {
    return node.prim == Prim::Matmul && is_half(graph.type(node.result).dtype);
  };
  return rewrite(graph, applies, [&](const ir::Node& node, const std::vector<Expr>& x) {
    const ir::Type& type = graph.type(node.result);
    const Expr a = x[0].widen();
    const bool is_gemv = uses_gemv(layout_of(a), layout_of(x[1]), target);
    if (!is_gemv && type.dtype == ir::DType::BF16 && target.multiplies_bfloat16)
      return std::vector<Expr>();
    const Expr product = matmul(a, is_gemv ? x[1] : widened(x[1]));
    return std::vector{(x.size() == 3 ? product + x[2].widen() : product).to(type.dtype)};
  });
}

}  // namespace tarry::cpu
