// A loop over a recurrent cell makes the same thin product at every time step. This pass joins
// those that do not depend on each other into one product, which is large enough to run at full
// speed.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// a0 @ b, a1 @ b, ... become rows of one product, and a0 @ b0 + a1 @ b1 + ... becomes one product
// of greater depth.
ir::Graph join_products(ir::Graph graph);

}  // namespace tarry::cpu
