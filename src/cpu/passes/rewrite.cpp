#include "cpu/passes/rewrite.h"

#include <algorithm>
#include <numeric>

#include "ir/passes.h"

namespace tarry::cpu {

ir::Graph rewrite(ir::Graph& graph, const std::function<bool(const ir::Node&)>& applies,
                  const Replacement& replace) {
  if (std::ranges::none_of(graph.nodes, applies)) return std::move(graph);
  ir::Builder builder;
  builder.reserve(graph.nodes.size());
  std::vector<ir::ValueId> new_id(graph.values.size());
  for (const ir::Node& node : graph.nodes) {
    builder.set_origin(node.origin);
    ir::Node copy{node.prim, node.operands, node.attrs, node.callee, node.origin};
    for (ir::ValueId& operand : copy.operands) operand = new_id[operand];
    std::vector<ir::Expr> values;
    if (applies(node)) {
      for (ir::ValueId operand : copy.operands) values.emplace_back(builder, operand);
      values = replace(node, values);
    }
    const auto results = new_id.begin() + node.result;
    if (!values.empty()) {
      std::ranges::transform(values, results, &ir::Expr::id);
    } else if (node.prim == ir::Prim::Token) {
      *results = builder.token();
    } else if (node.result_count == 1) {
      *results = builder.add(std::move(copy), {&graph.type(node.result), 1});
    } else {
      std::iota(results, results + node.result_count,
                builder.add(std::move(copy), graph.result_types(node)));
    }
  }
  ir::ValueIds outputs = graph.outputs;
  for (ir::ValueId& output : outputs) output = new_id[output];
  ir::Graph rewritten = ir::remove_dead_code(std::move(builder).finish(outputs));
  rewritten.sizes = graph.sizes;
  return rewritten;
}

ir::Dims strides_of(const ir::Graph& graph, ir::ValueId operand) {
  const ir::Node& node = graph.producer(operand);
  return node.prim == ir::Prim::View ? graph.region(node).strides
                                     : ir::row_major_strides(graph.type(operand).shape);
}

}  // namespace tarry::cpu
