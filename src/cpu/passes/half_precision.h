// Products of float16 and bfloat16.
#pragma once

#include "cpu/support/host.h"

namespace tarry::cpu {

// Turns products of 16-bit floats into float32 products, whose results are rounded. The matrix of a
// matrix-vector product is left in 16 bits and widened in registers, so that half as much is read.
// Other bfloat16 products stay with the library if the processor has instructions for them.
ir::Graph widen_products(ir::Graph graph, const Target& target);

}  // namespace tarry::cpu
