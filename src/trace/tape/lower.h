#pragma once

#include <vector>

#include "ir/graph.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

// The tape as a verified graph, with its failures hoisted. Input i is slot i, the words are the
// tape's, and the outputs are the last values of the `wanted` slots. Touches no buffer.
ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, bool with_effects = true);

// The same as a function of tensors, with the words as constants. It returns the `results` in their
// own shapes. An input has the shape of the one of `inputs` that fills it, or else of its first
// use, with its dimensions in the order of memory. Storages that are not on the tape follow its
// slots.
ir::Graph lower_standalone(const Tape& tape, const std::vector<Root>& inputs,
                           const std::vector<Root>& results, bool with_effects);

// The `wanted` slots, each in the layout that last filled it.
std::vector<Root> roots_of(const Tape& tape, const std::vector<bool>& wanted);

}  // namespace tarry::trace
