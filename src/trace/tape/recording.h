// A copy of all that one thread records during one call, kept so that it can be launched again.
#pragma once

#include <optional>
#include <string>

#include "trace/tape/dry_run.h"

namespace tarry::trace {

class Recording {
 public:
  // Consecutive entries, which are an optimizer's step. Each launch supplies their scalars.
  struct Range {
    size_t first = 0;
    size_t end = 0;
  };

  // Starts it on this thread. If it `is_dry`, the ops are only recorded, and never run.
  explicit Recording(bool is_dry);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();
  void stop();

  // The one that this thread's ops are copied to, or null. A dry one takes them as a DryRun does.
  static Recording* current();
  void append(const OpCall& call, Frontend& frontend);
  void mark_iteration() { tape_->mark_iteration(); }
  // The call has done something that its tape cannot repeat.
  void refuse(const std::string& why);
  // Refuses this thread's, if it has one: a call that catches the error has branched on values.
  static void note_error();

  const Tape& tape() const { return *tape_; }
  // Whether the storage was made before the call.
  bool is_older(const LazyStorage& storage) const { return storage.serial < first_serial_; }
  // Whether it is older, or on the tape. A value from the host is then no constant of the tape.
  bool knows(const LazyStorage& storage) const;
  // What the call uploaded to a slot of its own, or null. It must have stopped.
  runtime::BufferRef constant(size_t slot) const;

  std::optional<std::string> refusal;
  std::vector<Range> optimizer_steps;

 private:
  const uint64_t first_serial_ = LazyStorage::next_serial();
  std::optional<DryRun> dry_run_;
  std::shared_ptr<Tape> tape_;
  std::optional<std::vector<FutureRef>> constants_;  // by slot
};

}  // namespace tarry::trace
