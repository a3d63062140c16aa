// Convolutions work with vectors of channels, and transpose images that do not have them last.
// This keeps the channels last from one convolution to the next, through all that lies between.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// Inputs and outputs keep their layouts.
ir::Graph carry_channels_last(ir::Graph graph);

}  // namespace tarry::cpu
