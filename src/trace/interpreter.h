// Runs a tape op by op with ATen's CPU kernels. That is quicker than compiling for code that runs
// once, and it is how a failed program gets the exception and the state that eager would have.
#pragma once

#include <exception>
#include <vector>

#include "trace/journal.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

struct Interpretation {
  const Tape& tape;
  std::span<const runtime::RuntimeScalar> runtime_scalars;
  const std::vector<bool>& wanted;
  // By slot. Starts with the inputs, and ends with the values of the `wanted` slots.
  std::vector<runtime::BufferRef>& values;
  runtime::Monitor monitor;
  const Journal* journal = nullptr;
  std::vector<bool> omitted;  // by entry: whether to skip it and go on; may be empty
};

struct Outcome {
  size_t stopped_at;         // the entry that failed or was not to run; else the number of entries
  std::exception_ptr error;  // what that entry threw
  std::vector<bool> missed_a_write;  // by slot: whether an op that writes it was skipped
};

// Runs the entries before `stop_at`, or until one fails, and skips the rest, as eager would after
// an exception. Ops such as `zeros`, which fill a new storage from nothing, still run, since their
// result is right whatever came before; but if a skipped op was to update it, it has no value.
Outcome interpret(const Interpretation& run, size_t stop_at = SIZE_MAX);

// The memory that `interpret` takes, not counting the kernels' own temporaries.
runtime::MemoryUse interpreter_memory(const Tape& tape, const std::vector<bool>& wanted);

}  // namespace tarry::trace
