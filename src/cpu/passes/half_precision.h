#pragma once

#include "cpu/support/host.h"

namespace tarry::cpu {

// Makes products of halves into products of floats, rounded afterwards. A matrix that only a few
// rows meet stays as it is, to be widened in registers, so that half as much memory is read.
ir::Graph widen_products(ir::Graph graph, const Target& target);

}  // namespace tarry::cpu
