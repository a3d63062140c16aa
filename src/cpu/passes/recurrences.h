// A recurrent layer makes the same thin product at every step. These rewrites join the ones that do
// not depend on each other, into a product that is large enough to run at full speed.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// a0 @ b, a1 @ b, ... become rows of one product, and a0 @ b0 + a1 @ b1 + ... becomes one product
// of greater depth.
ir::Graph join_products(ir::Graph graph);

}  // namespace tarry::cpu
