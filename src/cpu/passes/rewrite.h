// The common part of the passes that replace some nodes of a graph with others.
#pragma once

#include <functional>
#include <vector>

#include "ir/expr.h"

namespace tarry::cpu {

// Returns a value for each of the node's results, or none to leave the node as it is. The node is
// in the old graph, and `operands` are in the new one.
using Replacement =
    std::function<std::vector<ir::Expr>(const ir::Node&, const std::vector<ir::Expr>& operands)>;

// Copies `graph`, calling `replace` for each node for which `applies` is true. Both may read
// `graph`. If there is no such node, `graph` itself is moved to the result.
ir::Graph rewrite(ir::Graph& graph, const std::function<bool(const ir::Node&)>& applies,
                  const Replacement& replace);

// The strides with which a routine would read this operand.
ir::Dims strides_of(const ir::Graph& graph, ir::ValueId operand);

inline bool has_contiguous_rows(const ir::Graph& graph, ir::ValueId operand) {
  return graph.type(operand).shape.back() == 1 || strides_of(graph, operand).back() == 1;
}

}  // namespace tarry::cpu
