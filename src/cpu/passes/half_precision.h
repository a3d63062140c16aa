// Gives matmuls, convolutions and attention of 16-bit floats the forms that their routines take.
#pragma once

#include "cpu/support/host.h"

namespace tarry::cpu {

// A weight that autocast rounds is read in float32, and rounded as it is packed. Convolutions with
// few channels in a group are widened to float32, and so are attention's masks.
ir::Graph adapt_half_matmuls(ir::Graph graph, const Target& target);

}  // namespace tarry::cpu
