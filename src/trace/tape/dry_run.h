// Recording without running: how graphs and decompositions become tapes that can be used again.
#pragma once

#include <optional>
#include <stdexcept>

#include "trace/tape/tape.h"

namespace tarry::trace {

// No tape can do what a call does, as when an op needs values. PyTorch's bindings keep nothing of
// an exception but its text, so making one also sets the current dry run's `refusal`.
struct CaptureRefused : std::runtime_error {
  static constexpr const char* kPrefix = "Tarry cannot capture this: ";
  explicit CaptureRefused(const std::string& why);
  std::string why() const { return what() + std::char_traits<char>::length(kPrefix); }
};

// While one lives, this thread's ops go to its tape and to no device.
class DryRun {
 public:
  DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

  // The innermost on this thread, or null.
  static DryRun* current();
  // Whether this thread is within a dry run that `has_any_sizes`.
  static bool plans_any_sizes();

  // Gives a new storage the next slot, as an input whose value each replay will supply.
  void add_input(LazyStorage& storage);

  const std::shared_ptr<Tape> tape = std::make_shared<Tape>();
  int64_t draws = 0;                   // random numbers reserved so far; counters start at 0
  bool is_quiet = false;               // its ops are not the user's, and are not counted
  bool fixes_numbers = false;          // see Signature::has_fixed_scalars
  bool has_any_sizes = false;          // even ones at which no op could run, so no kernel is tried
  Site site = kNoSite;                 // if set, the line of every op
  std::optional<std::string> refusal;  // why an op was last refused

 private:
  DryRun* outer_;
};

}  // namespace tarry::trace
