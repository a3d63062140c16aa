// Passes over whole graphs. Simplification and common subexpressions are the builder's.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tarry::ir {

// Keeps what the outputs and the last token depend on, and the Inputs that these use.
Graph remove_dead_code(Graph graph);

// A view of a copy is simplified to a view of the original, which may have been updated since. This
// moves it before that update, so that the update can still be made in place.
Graph hoist_overtaken_views(Graph graph);

// Moves the nodes that can fail, and all that they depend on, ahead of the rest. So do the reads of
// what those update. A backend that overwrites no input before the last of them leaves the inputs
// whole when the program fails.
Graph hoist_failures(Graph graph);

// Replaces the checks by one more output, a pred that says whether they all held. If not, each
// output i for which `replaces[i]` is an Input has that input's value, so that a backend can give
// the input's memory to it and still lose nothing. The graph must have no host call.
// The pred is also false if the new Input number `earlier` is, where that is not -1.
//
// With collectives it is also false if a check had failed in another process by the time of one of
// them. Another pred then comes before it, for this process's own checks. Each collective is made
// to depend on the last, so that no compiler can reorder, merge or drop any.
Graph make_checks_an_output(Graph graph, const std::vector<ValueId>& replaces, int earlier = -1);

// Throws InternalError, naming the node, if the graph breaks a rule of prim.h.
void verify(const Graph& graph);

std::string to_string(const Graph& graph, const Node& node);
std::string to_string(const Graph& graph);

}  // namespace tarry::ir
