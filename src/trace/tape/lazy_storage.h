// What stands behind a storage on the device, in place of memory.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <string>

#include "ir/sharding.h"
#include "runtime/buffer.h"

namespace tarry::trace {

class Stream;

// Numbers the jobs of one stream, from 1.
using Ticket = uint64_t;

// Why some storages have no value. They are called lost.
struct Failure {
  std::string why;
  // Storages with this serial number or a later one were made after the op that failed, so eager
  // PyTorch would never have made them.
  uint64_t first_later_storage = 0;
  // The op's own exception. It expires once the thread that recorded the op has raised it, because
  // a Python exception keeps frames and tensors alive.
  std::weak_ptr<const std::exception_ptr> error;
  mutable std::atomic<bool> was_raised = false;  // on any thread
};

using FailureRef = std::shared_ptr<const Failure>;

// One value of a storage, which a job may still have to compute. Each job that writes a storage
// gives it a new future, so whoever holds the old one still reads the old value.
struct FutureBuffer {
  explicit FutureBuffer(runtime::BufferRef buffer = nullptr, uint64_t storage = 0)
      : buffer(std::move(buffer)), storage(storage) {}

  runtime::BufferRef value() const {
    const std::scoped_lock lock(moving);
    return buffer;
  }

  // The job that computes the future sets one of these two before it counts as finished.
  runtime::BufferRef buffer;
  FailureRef failure;
  uint64_t storage;  // its serial number
  // How the program that computes it leaves it, if several devices run that. Set as it starts.
  std::atomic<const ir::Sharding*> sharding = nullptr;

  // Guards `buffer`, which a job that reads it may replace by a copy on an accelerator.
  static inline std::mutex moving;
};

using FutureRef = std::shared_ptr<FutureBuffer>;

// Guarded by the tracer's lock, except that `release` may be called on any thread at any time.
class LazyStorage : public std::enable_shared_from_this<LazyStorage> {
 public:
  // The ticket of a write that is still on a tape.
  static constexpr Ticket kPending = UINT64_MAX;

  // The result stays valid until `release`. After that, only tapes keep it.
  static LazyStorage* create(int64_t bytes, int device) {
    auto storage = std::make_shared<LazyStorage>(bytes, device);
    storage->self_ = storage;
    return storage.get();
  }

  static uint64_t next_serial() { return next_serial_.load(std::memory_order_relaxed); }

  explicit LazyStorage(int64_t bytes, int device = 0) : bytes(bytes), device(device) {}

  // The last tensor on this storage has died.
  void release() {
    alive = false;
    if (std::atomic<int64_t>* total = retained_bytes) *total += bytes;
    const std::shared_ptr<LazyStorage> last = std::move(self_);
  }

  bool is_pending() const { return ticket == kPending; }

  const int64_t bytes;
  const int device;
  const uint64_t serial = next_serial_++;  // unlike its address, never reused
  std::atomic<bool> alive = true;
  // Its value, not counting writes that are still on a tape. Null if it is uninitialised.
  FutureRef future;
  // The stream that wrote it last, and the job that does so. Null if its value came from the host.
  Stream* writer = nullptr;
  Ticket ticket = 0;
  // While a tape reads its value: that tape's count of the memory that nothing else keeps.
  std::atomic<std::atomic<int64_t>*> retained_bytes = nullptr;
  // The user's choice, which holds for all of its values.
  std::atomic<const ir::Sharding*> sharding = nullptr;
  static inline std::atomic<bool> any_is_sharded = false;  // or ever was

 private:
  static inline std::atomic<uint64_t> next_serial_ = 1;
  std::shared_ptr<LazyStorage> self_;
};

// The user's choice, or else that of the program which computed its value. Needs the tracer's lock.
inline const ir::Sharding* sharding_of(const LazyStorage& storage) {
  if (const ir::Sharding* const chosen = storage.sharding) return chosen;
  return storage.future ? storage.future->sharding.load() : nullptr;
}

}  // namespace tarry::trace
