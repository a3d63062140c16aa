// Runs a tape op by op through the host's kernels. This is the tier for code that runs once, and
// the way that a failed program gets eager's exception and eager's state.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "trace/journal.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

struct Failure {
  SignatureRef signature;
  Site site;
  std::exception_ptr error;
};

struct Interpretation {
  const Tape& tape;
  std::span<const runtime::Word> words;
  const std::vector<bool>& wanted;
  // By slot. Starts with the inputs, and ends with the values of the `wanted` slots.
  std::vector<runtime::BufferRef>& values;
  runtime::Monitor monitor;
  const Journal* journal = nullptr;
};

// After an op fails, storages that already have a value keep it, and the rest get none. Only ops
// that fill a new storage from nothing still run, so that state which is created on first use,
// such as an optimizer's, exists for the next step. If `doomed`, it is so from the start.
std::optional<Failure> interpret(const Interpretation& run, bool doomed = false);

// What that takes, not counting the kernels' own temporaries.
runtime::MemoryUse interpreter_memory(const Tape& tape, const std::vector<bool>& wanted);

}  // namespace tarry::trace
