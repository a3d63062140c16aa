// The lazy device: one tape shared by all threads, and the decisions of when to run it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "trace/region.h"
#include "trace/runner.h"

namespace tarry::trace {

class Tracer {
 public:
  // Past either bound, the next op outside a region first runs what is pending.
  static constexpr size_t kMostEntries = size_t{1} << 15;
  static constexpr int64_t kMostOrphanedBytes = int64_t{512} << 20;

  Tracer(Frontend& frontend, runtime::Backend& backend, const Profiler& profiler)
      : frontend_(frontend), backend_(backend), runner_(frontend, backend, profiler) {}

  Frontend& frontend() const { return frontend_; }
  runtime::Backend& backend() const { return backend_; }

  void record(const Call& call);
  // Tells the observer of an op that runs at once.
  void note_unlowered(const std::string& op);
  // Computes all that is pending and alive.
  void flush(Cause cause = Cause::Sync);

  // The cell's value, for `op`. If `to_write`, nobody else has the buffer, and no pending op needs
  // it.
  runtime::BufferRef read(Cell& cell, std::string_view op, bool to_write = false);
  // Gives the cell a value, and records nothing.
  void assign(Cell& cell, runtime::BufferRef buffer);
  // False for a cell that nothing has written or is going to.
  bool has_value(const Cell& cell);

  // A region holds the ops of the thread that entered it. Only the outermost flushes.
  void enter(const std::shared_ptr<Region>& region);
  void leave(Region& region, bool succeeded);
  static bool in_region();
  // The region of this thread that forbids reads, if any.
  static const Region* full_graph_region();

  // For whatever must see the tape or a trie, or change the runner.
  void with_lock(const std::function<void(const Tape&, Runner&)>& work);

  // In a forked child, whose copies of the locks and threads cannot be trusted.
  void disown() { disowned_ = used_; }

  // Whether ops outside regions run as they are recorded.
  std::atomic<bool> eager = false;

 private:
  class Lock;

  void refuse_in_full_graph(std::string_view op);
  void flush_locked(Cause cause, std::string_view op = {});

  Frontend& frontend_;
  runtime::Backend& backend_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  bool used_ = false;
  bool disowned_ = false;
  Tape tape_;
  Runner runner_;
};

}  // namespace tarry::trace
