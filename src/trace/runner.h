// Finds or compiles the programs of tapes, runs them, and reports on both.
#pragma once

#include <memory>

#include "trace/job.h"
#include "trace/mutex.h"
#include "trace/observer.h"
#include "trace/segments.h"

namespace tarry::trace {

// When to compile a graph: at its second sight, at its first, or never.
enum class JitMode : uint8_t { Auto, Always, Never };

struct Backends {
  runtime::Backend& device;
  runtime::Backend& host;  // for compiled functions of CPU tensors; may be the same
  int device_count = 1;
  bool asynchronous = false;
};

// Any thread may use it. One compiles at a time, while the others find and run cached programs.
class Runner {
 public:
  Runner(Frontend& frontend, const Backends& backends, const Profiler& profiler)
      : frontend_(frontend),
        device_backend_(&backends.device),
        host_backend_(backends.host),
        profiler_(profiler) {}

  // Gives the report its program, unless it has one or is to run op by op. Changes no storage.
  void prepare(RunReport& report);
  // Runs the job on this thread. A queued job has been reported already, and has no `report`.
  void execute(Job& job, RunReport* report) const;
  // Tells the observer of the run. Then, unless the job's own error is about to be raised, raises
  // any fault of the compiler, or warns of recompiles.
  void finish(RunReport& report, bool has_failed);
  // Tells the observer of an op that has no lowering.
  void note_unlowered(const std::string& op, Site site);

  // Runs `work`, which uses a backend, while no other thread is compiling.
  void with_compiler(const std::function<void()>& work);

  runtime::Backend& device_backend() const { return *device_backend_; }
  // No job may be waiting or running.
  void set_device_backend(runtime::Backend& backend) { device_backend_ = &backend; }
  bool has_accelerator() const { return device_backend_ != &host_backend_; }
  bool is_observed() const { return is_observed_; }
  void set_observer(std::shared_ptr<Observer> observer);
  size_t cached_graphs();
  void clear_caches();

  std::atomic<JitMode> jit_mode = JitMode::Auto;

 private:
  enum class Planning : uint8_t { None, OnlyBySegments, BySegments, Whole };

  static Planning planning_at_first_sight(const Tape& tape);
  Planning look_up(RunReport& report, const GraphKey& key);
  void compile(RunReport& report, const GraphKey& key, Planning planning);
  runtime::Backend& backend_for(const RunReport& report) const;
  runtime::Monitor make_monitor(RunReport& report) const;
  void warn_of_recompiles(const RunReport& report);

  Frontend& frontend_;
  std::atomic<runtime::Backend*> device_backend_;
  runtime::Backend& host_backend_;
  const Profiler& profiler_;

  // Held for as long as a compile or a report takes. It is taken before `cache_mutex_`.
  Mutex compiler_mutex_{frontend_};
  Segmenter segmenter_;
  std::shared_ptr<Observer> observer_;
  std::atomic<bool> is_observed_ = false;
  std::atomic<bool> observer_wants_times_ = false;

  // Held briefly.
  Mutex cache_mutex_{frontend_};
  ProgramCache cache_;
  Recompiles recompiles_;
};

}  // namespace tarry::trace
