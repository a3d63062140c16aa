// The frame of the passes that replace some nodes of a graph with others.
#pragma once

#include <functional>
#include <vector>

#include "ir/expr.h"

namespace tarry::cpu {

// Gives a value for each of the node's results, or none to keep it. `operands` are in the new
// graph.
using Replacement =
    std::function<std::vector<ir::Expr>(const ir::Node&, const std::vector<ir::Expr>& operands)>;

// `replace` is asked about the nodes that `applies` to. Both may look at `graph`, which is moved
// from only if there are no such nodes.
ir::Graph rewrite(ir::Graph& graph, const std::function<bool(const ir::Node&)>& applies,
                  const Replacement& replace);

}  // namespace tarry::cpu
