// Convolutions work on vectors of channels, and transpose any image whose channels are not last.
// This pass stores images with their channels last from one convolution to the next, through all
// the ops between them, wherever that saves more transposing than it causes.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// Inputs and outputs keep their layouts.
ir::Graph carry_channels_last(ir::Graph graph);

}  // namespace tarry::cpu
