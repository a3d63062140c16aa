#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace tarry::cpu {

// Rewrites the reductions that the loop form serves badly. One over a tiny extent becomes
// pointwise ops. A long one with few results or a short row of them, or down the rows of a large
// array, becomes two, so that threads share the first.
ir::Graph reshape_reductions(ir::Graph graph);

}  // namespace tarry::cpu
