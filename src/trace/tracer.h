// The lazy device: it puts each op on its thread's tape, and decides when tapes are flushed.
//
// Each thread has a stream for each device, so its graphs and its failures are its own. Threads
// meet only at the storages that they share:
//  - Using a storage that is pending on another thread's tape flushes that tape.
//  - Writing a storage that another thread's tape reads detaches it there. That tape keeps the old
//    value, which is then copied rather than overwritten.
//
// One lock guards the tapes, the storages and the regions' tries. It is held to record an op or end
// a tape, and never while a program compiles or runs.
#pragma once

#include <atomic>
#include <functional>
#include <string_view>

#include "trace/region.h"
#include "trace/stream_table.h"

namespace tarry::trace {

class Tracer {
 public:
  // Past either bound, the thread's next op outside a region first flushes its tape.
  static constexpr size_t kMaxEntries = size_t{1} << 15;
  static constexpr int64_t kMaxRetainedBytes = int64_t{512} << 20;

  Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler);

  Frontend& frontend() const { return frontend_; }
  Runner& runner() { return runner_; }
  int device_count() const { return device_count_; }
  // For a forked replica, which is to see only its own.
  void keep_one_device() { device_count_ = 1; }

  void record(const OpCall& call);
  void mark_iteration(int device);
  // Tells the observer of an op that runs at once.
  void note_unlowered(const std::string& op);

  // Starts all of this thread's pending work whose results are still referenced.
  void flush(Cause cause = Cause::Sync);
  // Waits for this thread's programs, and raises any failure of theirs.
  void wait();
  // These two bracket an optimizer's step. The second gives its ops on each device that has any.
  void begin_update(bool is_first = false);
  std::vector<std::shared_ptr<const Update>> end_update();
  // Flushes every thread's tapes and waits for them. Each failure stays with its own thread.
  void finish_all_threads(Cause cause = Cause::OtherThread);
  // For the end of the process: waits for every program, and prints the failures that nobody saw.
  void shut_down();

  // The storage's value, on whichever device it is. `op` names the reader, for messages. Given
  // a `step`, it leaves the failures of other steps to be raised later.
  runtime::BufferRef value(LazyStorage& storage, std::string_view op, bool to_write = false,
                           std::optional<uint64_t> step = {});
  // Likewise, on the host. With `to_write` the caller may change the buffer, since nobody else and
  // no pending op has it.
  runtime::BufferRef read(LazyStorage& storage, std::string_view op, bool to_write = false) {
    return runtime::on_host(value(storage, op, to_write));
  }
  // Its value if that is on the host already, and otherwise null. Runs and waits for nothing.
  runtime::BufferRef peek(const LazyStorage& storage);
  // Gives the storage a value, and records nothing.
  void assign(LazyStorage& storage, runtime::BufferRef buffer);
  // False for a storage that nothing has written or is going to.
  bool has_value(const LazyStorage& storage);
  bool is_pending(const LazyStorage& storage);
  // The user's choice, or else the compiler's. Null if it has neither, or is still on a tape.
  const ir::Sharding* sharding(const LazyStorage& storage);
  // Makes the user's choice. With null, later programs take its value as they would the host's.
  void shard(LazyStorage& storage, const ir::Sharding* sharding);
  // Whether it was to be computed by or after an op that failed. Waits for the checks that decide.
  bool is_lost(const LazyStorage& storage);

  // Launches a captured tape on `storages`, which go by slot. Pending work is flushed first only if
  // the tape depends on it. The report comes back with the program, for the caller to keep.
  // Where execution is asynchronous it waits only for checks of values, unless it `waits` for all.
  void replay(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
              RunReport& report, bool waits);
  // Runs a captured tape of CPU tensors at once. Each wanted value replaces its slot's `data`.
  void replay_on_host(Job& job, RunReport& report);

  // A region holds the ops of the thread that entered it. Only the outermost flushes.
  void enter(const std::shared_ptr<Region>& region);
  void leave(Region& region, bool succeeded);
  static bool in_region() { return !open_regions().empty(); }

  // Shows `work` the tape on which the first pending one of `storages` is, or else this thread's.
  // Meanwhile no tape or trie changes.
  void inspect(const std::function<void(const Tape&)>& work, int device = 0,
               std::span<const LazyStorage* const> storages = {});

  // For a forked child, which has none of its parent's threads and may have copies of held locks.
  void disown() { disowned_ = used_; }
  bool is_disowned() const { return disowned_; }

  // Whether ops outside regions run as they are recorded.
  std::atomic<bool> eager = false;

 private:
  // These take the lock when they need it.
  StreamTable::Streams& own_streams();
  std::vector<Stream*> all_streams();
  void check_usable() const;
  void flush_stream(Stream& stream, Trigger trigger);
  Ticket end_tape(Stream& stream, Trigger trigger);
  Ticket last_job(const Stream& stream);
  void raise_any_failure(Stream& stream);
  void raise_failure_of(uint64_t step, Stream& stream);
  void finish_step(Stream& stream);
  void retire_ended_threads();
  void refuse_in_full_graph(std::string_view op);

  // These are called with it.
  void prepare_use(LazyStorage& storage, Stream& user, bool writes, std::vector<Event>& to_start);
  runtime::BufferRef own_value(LazyStorage& storage);
  void bind_and_add(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
                    Stream& stream, const Trigger& trigger);

  Frontend& frontend_;
  int device_count_;
  std::atomic<bool> used_ = false;
  bool disowned_ = false;
  Runner runner_;
  Mutex mutex_{frontend_};
  StreamTable streams_;
};

}  // namespace tarry::trace
