#include "runtime/packed_weights.h"

#include <algorithm>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "runtime/metrics.h"
#include "runtime/pool.h"
#include "runtime/singleton.h"

namespace tarry::runtime {
namespace {

// Bounds the search through one buffer's copies.
constexpr size_t kMaxEntries = 64;

// One lock guards the entries of every buffer. No buffer is allocated or freed under it, because a
// fork takes this lock and the pool's in no fixed order.
struct Registry {
  std::mutex mutex;
  std::unordered_set<PackedWeights*> with_entries;
  size_t bytes = 0;
};

Registry& registry() { return singleton<Registry>(); }

}  // namespace

PackedWeights::Entry* PackedWeights::find_or_add(const Key& key) {
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  if (known != entries_.end()) return &*known;
  if (entries_.size() == kMaxEntries) return nullptr;
  registry().with_entries.insert(this);
  is_registered_ = true;
  return &entries_.emplace_back(Entry{key});
}

BufferRef PackedWeights::find(const Key& key, size_t bytes,
                              const std::function<void(std::byte*)>& pack) {
  {
    const std::scoped_lock lock(registry().mutex);
    Entry* const entry = find_or_add(key);
    if (entry == nullptr) return nullptr;
    // While one thread packs, the others do without and do not wait.
    if (entry->copy || entry->is_being_packed) return entry->copy;
    entry->requests = std::min(entry->requests + 1, kRequestsBeforePacking);
    if (entry->requests < kRequestsBeforePacking || registry().bytes + bytes > kMaxBytes)
      return nullptr;
    entry->is_being_packed = true;
  }
  BufferRef copy;
  try {
    copy = allocate(bytes);
    pack(copy->data());
    ++counter("KeptWeights");
  } catch (const OutOfMemory&) {
    copy = nullptr;
  } catch (...) {
    finish_packing(key, nullptr);
    throw;
  }
  finish_packing(key, copy);
  return copy;
}

// Meanwhile another thread may have cleared the entry, or used up the budget.
void PackedWeights::finish_packing(const Key& key, const BufferRef& copy) {
  const std::scoped_lock lock(registry().mutex);
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  if (entry == entries_.end()) return;
  entry->is_being_packed = false;
  if (!copy || entry->copy || registry().bytes + copy->size() > kMaxBytes) return;
  entry->copy = copy;
  registry().bytes += copy->size();
}

std::vector<PackedWeights::Entry> PackedWeights::take_entries() {
  std::vector<Entry> taken = std::exchange(entries_, {});
  for (const Entry& entry : taken) {
    if (entry.copy) registry().bytes -= entry.copy->size();
  }
  registry().with_entries.erase(this);
  is_registered_ = false;  // last, since the buffer's owner may then destroy this
  return taken;
}

void PackedWeights::clear() {
  if (!is_registered_) return;
  std::vector<Entry> freed_after_unlocking;
  const std::scoped_lock lock(registry().mutex);
  freed_after_unlocking = take_entries();
}

void PackedWeights::clear_all() {
  for (;;) {
    std::vector<Entry> freed_after_unlocking;
    const std::scoped_lock lock(registry().mutex);
    if (registry().with_entries.empty()) return;
    freed_after_unlocking = (*registry().with_entries.begin())->take_entries();
  }
}

}  // namespace tarry::runtime
