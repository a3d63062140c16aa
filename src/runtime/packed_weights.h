// Packed weights are copies of a buffer's contents in the order in which a matmul or convolution
// reads them. They are cached with the buffer until it is changed or freed, or memory runs short.
// Any number of threads may look them up at once.
//
// Packing often loses nothing. A buffer that only matmuls read can then be replaced by one that
// holds the packed copy alone, and unpacks it for any other reader.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/buffer.h"

namespace tarry::runtime {

// Writes a buffer's contents back from a packed copy.
using Unpack = std::function<void(const BufferRef& copy, std::byte* plain)>;

// The packed copies of one buffer.
class PackedWeights {
 public:
  using Key = std::vector<int64_t>;

  struct Request {
    Key key;       // names the copy among those of this buffer
    size_t bytes;  // the most that it takes
    // The versions of any other buffers, and the scalars, that go into it. A copy that was made
    // from others is out of date.
    Key other_sources;
    bool is_urgent = false;  // whether to pack at the first request
    // From this many requests on, the copy is outside the budget if all the buffer's copies
    // together fit `free_bytes`.
    int free_from = 0;
    size_t free_bytes = 0;
  };
  struct Found {
    BufferRef copy;  // null if there is none
    int requests = 0;
  };

  // The budget that the copies of all buffers share.
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  // Weights in training change at every step, so a copy is made only of those that stay unchanged
  // for this many requests.
  static constexpr int kRequestsBeforePacking = 3;

  // A frozen buffer is the user's own memory, with a promise that it will not change.
  explicit PackedWeights(bool is_frozen = false) : is_frozen(is_frozen) {}
  PackedWeights(const PackedWeights&) = delete;
  PackedWeights& operator=(const PackedWeights&) = delete;
  ~PackedWeights() { clear(); }

  // Calls `pack` if it is time to make the copy. The caller must own the source buffer.
  Found find(const Request& request, const std::function<BufferRef()>& pack);

  // Names the buffer's present contents, and no others in the process.
  int64_t version();
  // How many requests a copy must have had before it replaces the buffer. That grows each time the
  // buffer has to be unpacked again, so one that is read both ways soon settles.
  int requests_before_replacing() const { return requests_before_replacing_; }
  // A buffer with the contents of `plain`, which holds only `copy`. If the copy is cached with
  // `plain`, `request` is the one that found it.
  static BufferRef replacement_for(Buffer& plain, BufferRef copy, Unpack unpack,
                                   const Request* request);
  // Whether this is a replacement's, whose copy is the one requested.
  bool is_replaced_by(const Request& request) const;

  // None of these allocates, so they work when memory has run out.
  void note_change();
  void clear();
  static void clear_all();

  const bool is_frozen;

 private:
  class Replacement;

  struct Entry {
    Key key;
    Key other_sources;
    int requests = 0;
    bool is_being_packed = false;
    bool is_in_budget = true;
    BufferRef copy;
  };

  void keep(const Request& request, const BufferRef& copy);

  // The caller holds the lock.
  Entry* find_or_add(const Key& key);
  bool is_free(const Entry& entry, size_t bytes, const Request& request) const;
  std::vector<Entry> take_entries();

  std::vector<Entry> entries_;
  const Entry* sole_copy_ = nullptr;  // of a Replacement, which never changes
  std::atomic<int64_t> version_ = 0;  // 0 until it is asked for
  int requests_before_replacing_ = 1;
  std::atomic<bool> is_registered_ = false;  // lets most buffers be freed without the lock
};

}  // namespace tarry::runtime
