// One run of a tape. It holds values and not storages, so any thread can do it, with no lock.
#pragma once

#include "trace/program_cache.h"

namespace tarry::trace {

struct Job {
  std::shared_ptr<const Tape> tape;
  std::vector<runtime::RuntimeScalar> runtime_scalars;
  std::vector<bool> wanted;  // by slot: whether its last value is a result of the job
  // By slot, with null for the others: where the inputs come from, and where the wanted values go.
  // The job may overwrite an input that nobody else holds.
  std::vector<FutureRef> data;
  std::vector<FutureRef> results;
  VariantRef variant;  // null to run op by op
  int device = 0;
  // For a captured tape, whose entries only know the storages of the time when it was captured.
  std::optional<uint64_t> first_later_storage;
  std::vector<const ir::Sharding*> shardings;  // by slot: the user's choices; may be empty

  uint64_t step = 0;  // see stream.h

  // These are set as it runs.
  bool ran_compiled = false;
  std::optional<runtime::DeviceError> device_error;  // if it has been launched already, in vain
  std::shared_ptr<const std::exception_ptr> error;
  FailureRef failure;
  std::optional<size_t> failed_entry;  // if an op is to blame

  static inline std::atomic<int64_t> failures = 0;  // in this process
};

// Computes the results. If an op fails, it sets `error` to eager's exception and leaves eager's
// state: each older storage has the value that it had before that op, and each later one that a
// skipped op was to write is lost.
void perform(Job& job, Frontend& frontend, const runtime::Monitor& monitor = {});

// Likewise for a later job of the step that failed, which in eager would never have run.
void abandon(Job& job, FailureRef failure);

bool has_a_lost_input(const Job& job);

// For a job of a later step, which was recorded before `failure` was known to have cost it an
// input. It skips the ops that need a lost value, and runs the others.
void perform_around(Job& job, FailureRef failure, Frontend& frontend);

// For when those three throw, which they do only if even a few bytes cannot be allocated. It
// settles the remaining results without allocating.
void give_up(Job& job) noexcept;

// Raises what the user of a lost storage gets.
[[noreturn]] void raise_for_lost(const Failure& failure, Frontend& frontend);

}  // namespace tarry::trace
