// Copies of a buffer's contents in other forms, such as packed weights. They last until the buffer
// is changed or freed, or memory runs out.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/buffer.h"

namespace tarry::runtime {

class Derivatives {
 public:
  using Key = std::vector<int64_t>;

  // Of all buffers together.
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  // A copy is made when it is asked for this often, since weights in training soon change.
  static constexpr int kRequests = 3;

  Derivatives() = default;
  Derivatives(const Derivatives&) = delete;
  Derivatives& operator=(const Derivatives&) = delete;
  ~Derivatives() { clear(); }

  // Null unless `allocate` gave the buffer: other memory can change with no trace.
  static Derivatives* of(Buffer& buffer);

  // May be null. The caller holds the source, and `key` says all that `fill` depends on.
  BufferRef find(const Key& key, size_t bytes, const std::function<void(std::byte*)>& fill);

  void clear();
  static void clear_all();

 private:
  struct Entry {
    Key key;
    int requests = 0;
    BufferRef copy;
  };

  // These need the lock.
  Entry* entry_for(const Key& key);
  void give_up(std::vector<BufferRef>& copies);

  std::vector<Entry> entries_;
  std::atomic<bool> is_listed_ = false;
};

}  // namespace tarry::runtime
