// How `torch.compile` and `tarry.capture` tell calls apart, and where they keep what they recorded.
#pragma once

#include <memory>
#include <mutex>

#include "aten/record/storages.h"
#include "ir/graph.h"
#include "ir/hash.h"
#include "runtime/lru.h"

namespace tarry::aten {

// Two calls have equal keys if their tensors have the same layouts and aliasing, their numbers are
// equal, and their other arguments are the same objects.
class CallKey {
 public:
  using Words = std::vector<int64_t>;
  // A value of the frontend's. Releasing one may run any code, so that is never done under a lock.
  using Object = std::shared_ptr<void>;

  explicit CallKey(size_t arguments);

  void add_tensor(const at::Tensor& tensor, bool is_frozen = false);
  void add_integer(int64_t value);
  void add_float(double value);
  void add_object(Object object);
  // Adds the settings of this thread that decide which ops a function records, such as grad mode.
  void add_modes();

  // Ends the key. `storages` are those of its `tensors`.
  Words finish(const Storages& storages);
  // The key of a call without tensors.
  const Words& words() const { return words_; }

  std::vector<at::Tensor> tensors;
  std::vector<bool> frozen;     // by tensor
  std::vector<Object> objects;  // which must outlive the key, since it has their addresses
  ir::Sizes sizes = ir::Sizes::Fixed;

 private:
  Words words_;
};

// The entries of one function's most recent keys. Any number of threads may use it at once.
template <class Entry>
class CallCache {
 public:
  static constexpr size_t kCapacity = 256;

  std::shared_ptr<Entry> find(const CallKey::Words& key) {
    const std::scoped_lock lock(mutex_);
    const std::shared_ptr<Entry>* const found = entries_.find(key);
    return found != nullptr ? *found : nullptr;
  }

  // Gives the entry that the key then has, which is another thread's if that came first.
  std::shared_ptr<Entry> insert(CallKey::Words key, const std::shared_ptr<Entry>& entry) {
    std::shared_ptr<Entry> evicted;  // declared first, so that it dies after the lock is released
    const std::scoped_lock lock(mutex_);
    if (entries_.size() == kCapacity) evicted = entries_.oldest();
    return entries_.insert(std::move(key), entry);
  }

 private:
  std::mutex mutex_;
  runtime::Lru<CallKey::Words, std::shared_ptr<Entry>, WordsHash> entries_{kCapacity};
};

}  // namespace tarry::aten
