#pragma once

#include <vector>

#include "ir/graph.h"
#include "trace/tape.h"

namespace tarry::trace {

// The tape as a verified graph, with its failures hoisted. Input i is slot i, the words are the
// tape's, and the outputs are the last values of the `wanted` slots. Touches no buffer.
ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, bool with_effects = true);

}  // namespace tarry::trace
