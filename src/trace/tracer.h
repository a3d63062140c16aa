// The lazy device: a tape for each device, shared by all threads, and the decisions of when to run
// it.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "trace/region.h"
#include "trace/runner.h"
#include "trace/stream.h"

namespace tarry::trace {

class Tracer {
 public:
  // Past either bound, the next op outside a region first runs what is pending.
  static constexpr size_t kMaxEntries = size_t{1} << 15;
  static constexpr int64_t kMaxOrphanedBytes = int64_t{512} << 20;

  Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler);

  Frontend& frontend() const { return frontend_; }
  int device_count() const { return static_cast<int>(streams_.size()); }

  void record(const Call& call);
  // Tells the observer of an op that runs at once.
  void note_unlowered(const std::string& op);
  // Computes all that is pending and alive.
  void flush(Cause cause = Cause::Sync);
  // Waits for the programs that are queued, and raises any failure of theirs.
  void wait();

  // The storage's value, for `op`, wherever it is.
  runtime::BufferRef value(LazyStorage& storage, std::string_view op, bool to_write = false);
  // Likewise, on the host. If `to_write`, nobody else has the buffer, and no pending op needs it.
  runtime::BufferRef read(LazyStorage& storage, std::string_view op, bool to_write = false) {
    return runtime::on_host(value(storage, op, to_write));
  }
  // Gives the storage a value, and records nothing.
  void assign(LazyStorage& storage, runtime::BufferRef buffer);
  // False for a storage that nothing has written or is going to.
  bool has_value(const LazyStorage& storage);
  // Whether it was to be computed by or after an op that failed.
  bool is_lost(const LazyStorage& storage);

  // Runs a captured tape, whose `data` is still to be taken from the `storages`, by slot. Pending
  // work runs first only if it has to. The report keeps the program for next time.
  void replay(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
              RunReport& report);
  // The same for a job whose data is the host's. Threads can do this at once.
  void replay_on_host(Job& job, RunReport& report);

  // A region holds the ops of the thread that entered it. Only the outermost flushes.
  void enter(const std::shared_ptr<Region>& region);
  void leave(Region& region, bool succeeded);
  static bool in_region();
  // The region of this thread that forbids reads, if any.
  static const Region* full_graph_region();

  // For whatever must see the tape or a trie, or change the runner.
  void with_lock(const std::function<void(const Tape&, Runner&)>& work, int device = 0);

  // In a forked child, whose copies of the locks and threads cannot be trusted.
  void disown() { disowned_ = used_; }

  // Whether ops outside regions run as they are recorded.
  std::atomic<bool> eager = false;

 private:
  class Lock;

  void refuse_in_full_graph(std::string_view op);
  void flush_streams(const Trigger& trigger);
  void flush_stream(Stream& stream, Trigger trigger);
  // `make_job` is called once nothing can interrupt.
  void launch(Stream& stream, RunReport& report,
              const std::function<std::shared_ptr<Job>()>& make_job);
  static Trigger trigger(Cause cause, std::string_view op = {});

  Frontend& frontend_;
  bool asynchronous_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  bool used_;
  bool disowned_ = false;
  std::deque<Stream> streams_;
  Runner runner_;
};

}  // namespace tarry::trace
