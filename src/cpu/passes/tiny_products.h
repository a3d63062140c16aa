#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// Makes loops of the products that have less arithmetic than it costs to start a tile: batches of
// tiny matrices, and outer products. These then fuse with their neighbours.
ir::Graph loop_tiny_products(ir::Graph graph);

}  // namespace tarry::cpu
