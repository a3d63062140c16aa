// Quantisation reaches us as ordinary ops, from torchao or written by hand: 8-bit integers are
// converted, a zero point is subtracted, and a scale is applied, with views in between.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// Turns each Matmul whose right-hand matrix is computed so into a QuantizedMatmul, which reads the
// integers. If the left-hand one is too, with one scale for each row, it multiplies integers.
ir::Graph find_quantized_matmuls(ir::Graph graph);

}  // namespace tarry::cpu
