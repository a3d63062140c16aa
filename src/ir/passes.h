// Passes over whole graphs. Simplification and common subexpressions are the builder's.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tarry::ir {

// Keeps what the outputs and the last token depend on, and the Inputs that these use.
Graph remove_dead_code(Graph graph);

// Moves the nodes that can fail, and all that they depend on, ahead of the rest. A backend that
// overwrites no input before the last of them leaves the inputs whole when the program fails.
Graph hoist_failures(Graph graph);

// Throws InternalError, naming the node, if the graph breaks a rule of prim.h.
void verify(const Graph& graph);

std::string to_string(const Graph& graph, const Node& node);
std::string to_string(const Graph& graph);

}  // namespace tarry::ir
