// One run of a tape, with all that it needs, so that any thread can do it.
#pragma once

#include "trace/program_cache.h"

namespace tarry::trace {

struct Job {
  std::shared_ptr<const Tape> tape;
  std::vector<runtime::Word> words;
  std::vector<bool> wanted;
  // By slot: where an input comes from, and where a wanted value goes. Otherwise null.
  std::vector<std::shared_ptr<FutureBuffer>> data;
  VariantRef variant;  // null to run op by op
  int device = 0;
  bool compiled = false;  // once it has run: whether that was as a program
  // Once it has failed: why its results have no value.
  std::shared_ptr<const std::string> failure;

  static inline std::atomic<int64_t> failures = 0;  // in this process
};

// If an op fails, throws eager's exception and leaves eager's state.
void perform(Job& job, Frontend& frontend, const runtime::Monitor& monitor = {});

// For a job that was recorded after a failure, and so in eager would never have run.
void abandon(Job& job, std::shared_ptr<const std::string> failure);

}  // namespace tarry::trace
