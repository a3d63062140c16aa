// Finds or compiles the programs of tapes, runs them, and reports on both.
#pragma once

#include <memory>

#include "trace/job.h"
#include "trace/observer.h"

namespace tarry::trace {

enum class JitMode : uint8_t { Auto, Always, Never };

struct Backends {
  runtime::Backend& device;
  runtime::Backend& host;  // may be the same
  int device_count = 1;
  bool asynchronous = false;
};

// Belongs to the tracer's lock, except for `execute`.
class Runner {
 public:
  Runner(Frontend& frontend, const Backends& backends, const Profiler& profiler)
      : frontend_(frontend), backends_(backends), profiler_(profiler) {}

  // Gives the report its program, unless it has one or is to run op by op. Changes no storage.
  void prepare(RunReport& report);
  // Whether somebody wants to know how long each step of a program takes.
  bool is_timed() const { return profiler_.is_active() || (observer && observer->wants_times()); }
  // Runs the job on this thread, and returns what it threw.
  std::exception_ptr execute(Job& job, RunReport& report, bool timed) const;
  // Tells the observer, and then raises `error`, a fault of the compiler, or a warning.
  void finish(RunReport& report, const std::exception_ptr& error);

  size_t cached_graphs() const { return cache_.size(); }
  void clear_caches();

  JitMode jit_mode = JitMode::Auto;
  std::shared_ptr<Observer> observer;

 private:
  void find_or_compile(RunReport& report);
  runtime::Monitor make_monitor(RunReport& report) const;
  void warn_of_recompiles(const Departure& departure);

  Frontend& frontend_;
  Backends backends_;
  const Profiler& profiler_;
  ProgramCache cache_;
  Recompiles recompiles_;
};

}  // namespace tarry::trace
