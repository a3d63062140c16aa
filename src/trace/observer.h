// What the device tells the tools that watch it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trace/debug/recompiles.h"
#include "trace/program_cache.h"

namespace tarry::trace {

enum class Cause : uint8_t {
  Sync,
  OptimizerStep,
  Read,
  Bound,
  RegionEntry,
  RegionExit,
  Eager,
  CompiledInputs,  // a compiled function needs them
  CompiledCall,
};

struct Trigger {
  Cause cause = Cause::Sync;
  std::string op;    // that reads
  std::string name;  // of the graph, in a region
};

struct StepTime {
  std::string name;
  std::vector<Site> sites;
  double nanoseconds = 0;
};

// One run of a tape. The tape lasts only as long as the call that reports it.
struct RunReport {
  const Tape& tape;
  std::vector<bool> wanted;
  Trigger trigger;
  bool on_host = false;  // its tensors are the CPU's
  VariantRef variant;
  std::exception_ptr fault;  // of the compiler
  Site site = kNoSite;
  uint64_t hash = 0;
  bool missed = false;
  bool compiled = false;  // it ran as machine code
  double compile_nanoseconds = 0;
  double run_nanoseconds = 0;
  runtime::MemoryUse memory;
  std::vector<StepTime> steps;
  std::optional<Departure> departure;
};

// Is called with the device locked, and must not use it.
class Observer {
 public:
  virtual ~Observer() = default;
  // If not, it hears of a program as it is queued, and nothing waits for its sake.
  virtual bool wants_times() const = 0;
  virtual void ran(const RunReport& report) = 0;
  virtual void met_unlowered(const std::string& op, Site site) = 0;
};

// The host's own profiler.
class Profiler {
 public:
  virtual ~Profiler() = default;
  virtual bool is_active() const = 0;
  virtual void scope(const std::string& name, const std::function<void()>& body) const = 0;
};

}  // namespace tarry::trace
