#include "cpu/passes/passes.h"

#include "cpu/passes/rewrite.h"

namespace tarry::cpu {
namespace {

// The view of (batch, head, repeat, position, feature) that `x` is a reshape of, or null.
const ir::Node* repetition_in(const ir::Graph& graph, ir::ValueId x) {
  const ir::Node& view = graph.producer(graph.strip_aliases(x));
  if (view.prim != ir::Prim::View || graph.type(view.result).dtype != graph.type(x).dtype)
    return nullptr;
  const auto [shape, strides, offset] = graph.region(view);
  const bool repeats =
      shape.size() == 5 && strides[2] == 0 &&
      graph.type(x).shape == ir::Dims{shape[0], shape[1] * shape[2], shape[3], shape[4]};
  return repeats ? &view : nullptr;
}

bool has_repeated_heads(const ir::Graph& graph, ir::ValueId keys, ir::ValueId values) {
  const ir::Node* k = repetition_in(graph, keys);
  const ir::Node* v = repetition_in(graph, values);
  return k != nullptr && v != nullptr && graph.type(k->result) == graph.type(v->result);
}

}  // namespace

ir::Graph share_repeated_heads(ir::Graph graph) {
  const auto applies = [&](const ir::Node& node) {
    return node.prim == ir::Prim::Attention &&
           has_repeated_heads(graph, node.operands[1], node.operands[2]);
  };
  return rewrite(graph, applies, [&](const ir::Node& node, std::vector<ir::Expr> x) {
    ir::Builder& builder = x[0].builder();
    if (!has_repeated_heads(builder.graph(), x[1].id(), x[2].id())) return std::vector<ir::Expr>();
    for (const size_t i : {1, 2}) {
      const ir::Node& view = *repetition_in(builder.graph(), x[i].id());
      ir::Strided region = builder.graph().region(view);
      for (ir::Dims* dims : {&region.shape, &region.strides})
        dims->erase(dims->begin() + 2, dims->begin() + 3);
      x[i] = {builder, builder.view(view.operands[0], region, ir::Graph::shift(view))};
    }
    return apply(node.prim, x, graph.result_types(node), node.attrs);
  });
}

}  // namespace tarry::cpu
