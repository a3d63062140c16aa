// What the device tells the tools that watch it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trace/debug/recompiles.h"
#include "trace/program_cache.h"

namespace tarry::trace {

// Why a tape was flushed.
enum class Cause : uint8_t {
  Sync,
  OptimizerStep,
  Read,
  Bound,  // the tape grew too long, or kept too much memory
  RegionEntry,
  RegionExit,
  Eager,
  CompiledInputs,  // a compiled function needs pending tensors
  CompiledCall,
  OtherThread,  // another thread needs its results
  Settings,     // a setting that its ops depend on is about to change
};

struct Trigger {
  Cause cause = Cause::Sync;
  std::string op;            // the op that needs a value
  std::string name;          // of the region or compiled function, if there is one
  bool will_repeat = false;  // a promise that the tape is worth compiling at first sight
};

struct StepTime {
  std::string name;
  std::vector<Site> sites;
  double nanoseconds = 0;
  int first_entry = -1;  // of the ops that it does
};

// One run of a tape. The tape lasts only as long as the call that reports it.
struct RunReport {
  const Tape& tape;
  std::vector<bool> wanted;
  Trigger trigger;
  bool on_host = false;  // its tensors are the CPU's
  VariantRef variant;
  std::exception_ptr fault;  // what the compiler threw
  Site site = kNoSite;       // the line that flushed
  uint64_t hash = 0;
  bool missed = false;    // the cache had no program for it
  bool timed = false;     // somebody wants the time of each step, so it is not queued
  bool compiled = false;  // it ran as machine code
  Sample sample;
  double compile_nanoseconds = 0;
  double codegen_nanoseconds = 0;  // of those, in LLVM or in a plugin's compiler
  double run_nanoseconds = 0;
  runtime::MemoryUse memory;
  std::vector<StepTime> steps;
  std::optional<Departure> departure;
};

// Is called by one thread at a time, and meanwhile no other compiles.
class Observer {
 public:
  virtual ~Observer() = default;
  // If not, it hears of a program as that is queued, and execution stays asynchronous.
  virtual bool wants_times() const = 0;
  virtual void ran(const RunReport& report) = 0;
  virtual void met_unlowered(const std::string& op, Site site) = 0;
};

// PyTorch's profiler.
class Profiler {
 public:
  virtual ~Profiler() = default;
  virtual bool is_active() const = 0;
  virtual void scope(const std::string& name, const std::function<void()>& body) const = 0;
};

}  // namespace tarry::trace
