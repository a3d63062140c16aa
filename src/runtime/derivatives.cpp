#include "runtime/derivatives.h"

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "runtime/metrics.h"
#include "runtime/pool.h"
#include "runtime/singleton.h"

namespace tarry::runtime {
namespace {

constexpr size_t kMaxEntries = 64;

// Nothing is allocated from the pool, or given back to it, under this lock.
struct Registry {
  std::mutex mutex;
  std::unordered_set<Derivatives*> listed;
  size_t bytes = 0;
};

Registry& registry() { return singleton<Registry>(); }

}  // namespace

Derivatives::Entry* Derivatives::entry_for(const Key& key) {
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  if (known != entries_.end()) return &*known;
  if (entries_.size() == kMaxEntries) return nullptr;
  registry().listed.insert(this);
  is_listed_ = true;
  return &entries_.emplace_back(Entry{key});
}

BufferRef Derivatives::find(const Key& key, size_t bytes,
                            const std::function<void(std::byte*)>& fill) {
  Registry& all = registry();
  {
    const std::scoped_lock lock(all.mutex);
    Entry* const entry = entry_for(key);
    if (entry == nullptr) return nullptr;
    if (entry->copy) return entry->copy;
    entry->requests = std::min(entry->requests + 1, kRequests);
    if (entry->requests < kRequests || all.bytes + bytes > kMaxBytes) return nullptr;
  }
  BufferRef copy;
  try {
    copy = allocate(bytes);
  } catch (const OutOfMemory&) {
    return nullptr;
  }
  fill(copy->data());
  ++counter("KeptWeights");
  const std::scoped_lock lock(all.mutex);
  Entry* const entry = entry_for(key);
  if (entry != nullptr && !entry->copy && all.bytes + bytes <= kMaxBytes) {
    entry->copy = copy;
    all.bytes += bytes;
  }
  return copy;
}

void Derivatives::give_up(std::vector<BufferRef>& copies) {
  for (Entry& entry : entries_) {
    if (!entry.copy) continue;
    registry().bytes -= entry.copy->size();
    copies.push_back(std::move(entry.copy));
  }
  entries_.clear();
  registry().listed.erase(this);
  is_listed_ = false;
}

void Derivatives::clear() {
  if (!is_listed_) return;
  std::vector<BufferRef> copies;
  const std::scoped_lock lock(registry().mutex);
  give_up(copies);
}

void Derivatives::clear_all() {
  std::vector<BufferRef> copies;
  const std::scoped_lock lock(registry().mutex);
  while (!registry().listed.empty()) (*registry().listed.begin())->give_up(copies);
}

}  // namespace tarry::runtime
