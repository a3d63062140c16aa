// Batches of matmuls that have less arithmetic than it costs to start a tile.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// Rewrites batches of tiny matrices, and of outer matmuls, as multiplications and sums, which then
// fuse with their neighbours.
ir::Graph loop_tiny_matmuls(ir::Graph graph);

}  // namespace tarry::cpu
