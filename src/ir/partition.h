// Splits a graph between a device, which runs all but host calls, and the host.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace tarry::ir {

// Its values are those of the whole graph, past any aliases.
struct Part {
  int host_node = -1;  // the one node that the host runs, or -1 for the device
  Graph graph;         // what the device runs, where Input i is `inputs[i]`
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

// XLA's time to compile grows faster than the length of a chain of fusible nodes, so a longer one
// is cut.
inline constexpr int kLongestChain = 800;

// Parts in an order that keeps dependencies and effects, with as few for the device as any such
// order has. Device work waits for the last part that it can, where it fuses with its users.
std::vector<Part> partition(const Graph& graph);

}  // namespace tarry::ir
