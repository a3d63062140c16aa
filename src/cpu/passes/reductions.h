// Rewrites the reductions that a single loop nest would run badly.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace tarry::cpu {

// A reduction over a tiny extent becomes pointwise ops. Threads divide a nest only by its results,
// so a long reduction with few results becomes two: the first gives many partial results, in
// parallel, and the second combines them.
ir::Graph reshape_reductions(ir::Graph graph);

}  // namespace tarry::cpu
