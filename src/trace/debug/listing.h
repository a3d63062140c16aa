// A tape as the text of a program for XLA.
#pragma once

#include "trace/tape/assumptions.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

struct Listing {
  std::string text;
  std::vector<int> parameters;  // the slot of each
};

// HLO text if `as_hlo`, and otherwise StableHLO, with source lines. The other arguments are those
// of `lower_standalone`.
Listing list_for_xla(const Tape& tape, const std::vector<Root>& inputs,
                     const std::vector<Root>& results, bool with_effects, bool as_hlo,
                     Frontend& frontend, const Sample& sample = {});

}  // namespace tarry::trace
