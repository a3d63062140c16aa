// Turns a tape, whose ops update storages, into a graph of pure values.
#pragma once

#include <vector>

#include "ir/graph.h"
#include "trace/tape/assumptions.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

// The graph of a program. Input i is slot i, scalar i is runtime scalar i, and the outputs are the
// last values of the `wanted` slots. Every node that can fail comes as early as its operands allow.
// For an accelerator it holds only for runtime scalars that meet the `assumptions`.
ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, const runtime::Backend& backend,
                bool with_effects = true, const Sample& sample = {},
                std::vector<Assumption>* assumptions = nullptr);

// The graph of a compiled model, from a dry run. Input i is slot i, and the outputs are the last
// values of the `results`, which are slots. Scalars 0 and 1 are the generator's key and counter.
ir::Graph lower_for_compiled_model(const Tape& tape, const std::vector<int>& results);

// A graph that stands without the tape, for dumps and exports: its runtime scalars are constants,
// and its inputs and `results` have the shapes of tensors and not those of flat storages. An input
// takes its shape from the one of `inputs` that covers it, or else from its first use, with the
// dimensions in their order in memory. A storage that is not on the tape is numbered after the
// tape's slots. With `takes_seed`, the random ops draw by an int64 that is input kSeedInput.
ir::Graph lower_standalone(const Tape& tape, const std::vector<Root>& inputs,
                           const std::vector<Root>& results, bool with_effects,
                           const Sample& sample = {}, bool takes_seed = false);

inline constexpr int kSeedInput = INT32_MAX;

// The shardings of a run on `data`, with those that the user has `chosen`. Both go by slot, and
// where either is empty the tape's own count.
ir::Placement placement_of(const Tape& tape, std::span<const FutureRef> data = {},
                           std::span<const ir::Sharding* const> chosen = {});

// The `wanted` slots as tensors: each laid out as its last write was, or flat if that wrote a part.
std::vector<Root> roots_of(const Tape& tape, const std::vector<bool>& wanted);

}  // namespace tarry::trace
