// The state behind one device storage.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "runtime/buffer.h"

namespace tarry::trace {

// Belongs to the tracer's lock, except that a storage may die on any thread at any time.
class Cell : public std::enable_shared_from_this<Cell> {
 public:
  // The storage's own reference, which `release` gives up.
  static Cell* create(int64_t bytes) {
    auto cell = std::make_shared<Cell>(bytes);
    cell->self_ = cell;
    return cell.get();
  }

  explicit Cell(int64_t bytes) : bytes(bytes) {}

  void release() {
    alive = false;
    if (held_by_tape) orphaned_bytes += bytes;
    const std::shared_ptr<Cell> last = std::move(self_);
  }

  const int64_t bytes;
  const uint64_t serial = next_serial_++;  // unlike its address, never reused
  std::atomic<bool> alive = true;
  // The value before the tape. Null if nothing has written it yet.
  runtime::BufferRef buffer;
  int slot = -1;  // on the tape
  std::atomic<bool> held_by_tape = false;
  // Why it has no value, if the op that was to make it never ran.
  std::shared_ptr<const std::string> failure;

  // Memory that only the tape still holds.
  static inline std::atomic<int64_t> orphaned_bytes = 0;

 private:
  static inline std::atomic<uint64_t> next_serial_ = 0;
  std::shared_ptr<Cell> self_;
};

}  // namespace tarry::trace
