// Packed weights are copies of a buffer's contents in the order in which a product or convolution
// reads them. They are cached with the buffer until it is changed or freed, or memory runs short.
// Any number of threads may look them up at once.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/buffer.h"

namespace tarry::runtime {

// The packed copies of one buffer.
class PackedWeights {
 public:
  using Key = std::vector<int64_t>;

  // The budget that the copies of all buffers share.
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  // Weights in training change at every step, so a copy is made only of those that stay unchanged
  // for this many requests.
  static constexpr int kRequestsBeforePacking = 3;

  PackedWeights() = default;
  PackedWeights(const PackedWeights&) = delete;
  PackedWeights& operator=(const PackedWeights&) = delete;
  ~PackedWeights() { clear(); }

  // Null unless the buffer came from `allocate`, since other memory can change without notice.
  static PackedWeights* of(Buffer& buffer);

  // The copy that `key` names, which `pack` writes if it is time to make one. Null if there is
  // none. `key` must hold all that `pack` depends on, and the caller must own the source buffer.
  BufferRef find(const Key& key, size_t bytes, const std::function<void(std::byte*)>& pack);

  // Neither allocates, so both work when memory has run out.
  void clear();
  static void clear_all();

 private:
  struct Entry {
    Key key;
    int requests = 0;
    bool is_being_packed = false;
    BufferRef copy;
  };

  void finish_packing(const Key& key, const BufferRef& copy);

  // The caller holds the lock.
  Entry* find_or_add(const Key& key);
  std::vector<Entry> take_entries();

  std::vector<Entry> entries_;
  std::atomic<bool> is_registered_ = false;  // lets most buffers be freed without the lock
};

}  // namespace tarry::runtime
