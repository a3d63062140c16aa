// The state behind one device storage.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/buffer.h"

namespace tarry::trace {

// A storage's value, or the placeholder for one that a queued program will compute.
struct FutureBuffer {
  explicit FutureBuffer(runtime::BufferRef buffer = nullptr) : buffer(std::move(buffer)) {}

  // These two belong to the execution thread until it has finished the task `ticket`. After that a
  // program that only reads may still move the buffer to its device, under `moving`.
  runtime::BufferRef buffer;
  std::shared_ptr<const std::string> failure;  // why there is no buffer
  uint64_t ticket = 0;

  static inline std::mutex moving;
};

// Belongs to the tracer's lock, except that a storage may die on any thread at any time.
class LazyStorage : public std::enable_shared_from_this<LazyStorage> {
 public:
  // The storage's own reference, which `release` gives up.
  static LazyStorage* create(int64_t bytes, int device) {
    auto storage = std::make_shared<LazyStorage>(bytes, device);
    storage->self_ = storage;
    return storage.get();
  }

  explicit LazyStorage(int64_t bytes, int device = 0) : bytes(bytes), device(device) {}

  void release() {
    alive = false;
    if (held_by_tape) orphaned_bytes += bytes;
    const std::shared_ptr<LazyStorage> last = std::move(self_);
  }

  const int64_t bytes;
  const int device;
  const uint64_t serial = next_serial_++;  // unlike its address, never reused
  std::atomic<bool> alive = true;
  // The value before the tape. Null if nothing has written it yet.
  std::shared_ptr<FutureBuffer> future;
  int slot = -1;  // on the tape
  std::atomic<bool> held_by_tape = false;

  // Memory that only the tape still holds.
  static inline std::atomic<int64_t> orphaned_bytes = 0;

 private:
  static inline std::atomic<uint64_t> next_serial_ = 0;
  std::shared_ptr<LazyStorage> self_;
};

}  // namespace tarry::trace
