// A tape as the text of a program for XLA.
#pragma once

#include "trace/tape/assumptions.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

struct Listing {
  std::string text;
  std::vector<int> parameters;  // the slot of each
  bool takes_seed = false;      // in one more parameter, after those
};

// These two have source lines. Their other arguments are those of `lower_standalone`.
//
// HLO text if `as_hlo`, and otherwise StableHLO.
std::string dump_for_xla(const Tape& tape, const std::vector<Root>& results, bool with_effects,
                         bool as_hlo, Frontend& frontend, const Sample& sample);
// StableHLO that others will run. Its random ops take a seed, and a failed check shows in the
// results.
Listing export_for_xla(const Tape& tape, const std::vector<Root>& inputs,
                       const std::vector<Root>& results, Frontend& frontend);

}  // namespace tarry::trace
