#pragma once

#include "cpu/host.h"

namespace tarry::cpu {

// Makes products, convolutions and attention of halves into those of floats, rounded afterwards. A
// matrix that only a few rows meet stays as it is, to be widened in registers, so that half as much
// memory is read.
ir::Graph widen_products(ir::Graph graph, const Target& target);

}  // namespace tarry::cpu
