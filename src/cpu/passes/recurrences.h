// A loop over a recurrent cell makes the same thin matmul at every time step. This pass joins
// those that do not depend on each other into one matmul, which is large enough to run at full
// speed.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// a0 @ b, a1 @ b, ... become rows of one matmul, and a0 @ b0 + a1 @ b1 + ... becomes one matmul
// with a greater K.
ir::Graph join_matmuls(ir::Graph graph);

}  // namespace tarry::cpu
