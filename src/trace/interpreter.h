// Runs a tape op by op through the host's kernels. This is the tier for code that runs once, and
// the way that a failed program gets eager's exception and eager's state.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "trace/tape.h"

namespace tarry::trace {

struct Failure {
  SignatureRef signature;
  Site site;
  std::exception_ptr error;
};

// Leaves the values of the `wanted` slots in their cells.
//
// After an op fails, storages that already have a value keep it, and the rest get none. Only ops
// that fill a new storage from nothing still run, so that state which is created on first use,
// such as an optimizer's, exists for the next step.
std::optional<Failure> interpret(const Tape& tape, const std::vector<bool>& wanted,
                                 const runtime::Monitor& monitor = {});

// What that takes, not counting the kernels' own temporaries.
runtime::MemoryUse interpreter_memory(const Tape& tape, const std::vector<bool>& wanted);

}  // namespace tarry::trace
