// Runs tapes: finds or compiles their programs, recovers from failures, and reports on both.
#pragma once

#include <memory>

#include "trace/observer.h"
#include "trace/program_cache.h"

namespace tarry::trace {

enum class JitMode : uint8_t { Auto, Always, Never };

// Belongs to the tracer's lock.
class Runner {
 public:
  Runner(Frontend& frontend, runtime::Backend& backend, const Profiler& profiler)
      : frontend_(frontend), backend_(backend), profiler_(profiler) {}

  // Computes all that is pending and alive, and empties the tape.
  void run(Tape& tape, const Trigger& trigger);

  size_t cached_graphs() const { return cache_.size(); }
  void clear_caches();

  JitMode jit_mode = JitMode::Auto;
  std::shared_ptr<Observer> observer;

 private:
  const Variant* find_or_compile(RunReport& report);
  void execute(const Variant* variant, RunReport& report);
  void run_op_by_op(const RunReport& report, const runtime::Monitor& monitor);
  runtime::Monitor make_monitor(RunReport& report) const;
  void warn_of_recompiles(const Departure& departure);

  Frontend& frontend_;
  runtime::Backend& backend_;
  const Profiler& profiler_;
  ProgramCache cache_;
  Recompiles recompiles_;
};

}  // namespace tarry::trace
