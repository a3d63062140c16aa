// Which streams are which thread's.
#pragma once

#include <deque>
#include <optional>

#include "trace/stream.h"

namespace tarry::trace {

// A thread has one stream for each device. After it has ended and its work is done, they pass to a
// new thread. They are never destroyed, because storages point to them.
//
// All but `own` need the tracer's lock.
class StreamTable {
  struct Row;

 public:
  using Streams = std::deque<Stream>;  // by device

  // The streams of a thread that has ended, which only the holder of this may finish. If it dies
  // before they are freed, they can be claimed again.
  struct Claim {
    Streams& streams() const { return row->streams; }

    Row* row;
    std::shared_ptr<const void> life;
  };

  StreamTable(Frontend& frontend, Runner& runner, const Backends& backends);

  // Null until this thread has been added.
  Streams* own() const;
  Streams& add_this_thread();
  std::vector<Stream*> all();
  // Detaches the storage from every tape that has it, but for that of `except`.
  void detach(LazyStorage& storage, const Stream* except = nullptr);

  std::optional<Claim> claim_an_ended_thread();
  static void free(const Claim& claim) { claim.row->is_free = true; }

 private:
  struct Row {
    Streams streams;
    std::weak_ptr<const void> owner;  // expires as its thread ends
    bool is_free = false;
  };

  static inline std::atomic<uint64_t> next_id_ = 0;
  const uint64_t id_ = ++next_id_;
  Frontend& frontend_;
  Runner& runner_;
  int device_count_;
  std::deque<Row> rows_;
  // One for each device, if execution is asynchronous. They come last so that they are destroyed
  // first, and finish their jobs while the streams exist.
  std::deque<runtime::Queue> queues_;
};

}  // namespace tarry::trace
