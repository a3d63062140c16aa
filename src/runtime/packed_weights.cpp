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
// For a buffer that has been unpacked: the factor by which its wait grows, and the longest wait.
constexpr int kBackoff = 16;
constexpr int kMostRequests = 1 << 20;

// One lock guards the entries of every buffer. No buffer is allocated or freed under it, because a
// fork takes this lock and the pool's in no fixed order.
struct Registry {
  std::mutex mutex;
  std::unordered_set<PackedWeights*> with_entries;
  size_t bytes = 0;  // of the copies that are in the budget
};

Registry& registry() { return singleton<Registry>(); }

}  // namespace

class PackedWeights::Replacement final : public Buffer {
 public:
  Replacement(Buffer& plain, Entry entry, Unpack unpack)
      : Buffer(nullptr, plain.size()), entry_(std::move(entry)), unpack_(std::move(unpack)) {
    weights_.sole_copy_ = &entry_;
    weights_.version_ = plain.packed_weights()->version();
    weights_.requests_before_replacing_ = plain.packed_weights()->requests_before_replacing_;
  }

  bool is_on_host() const override { return false; }
  PackedWeights* packed_weights() override { return &weights_; }

  BufferRef download() const override {
    BufferRef plain = allocate(size());
    unpack_(entry_.copy, plain->data());
    ++counter("UnpackedWeights");
    PackedWeights& weights = *plain->packed_weights();
    weights.version_ = weights_.version_.load();
    weights.requests_before_replacing_ =
        std::min(weights_.requests_before_replacing_ * kBackoff, kMostRequests);
    if (entry_.key.empty()) return plain;
    {
      const std::scoped_lock lock(registry().mutex);
      weights.find_or_add(entry_.key)->other_sources = entry_.other_sources;
    }
    weights.keep({entry_.key, 0, entry_.other_sources}, entry_.copy);
    return plain;
  }

 private:
  Entry entry_;  // has no key if the copy is cached with another buffer
  Unpack unpack_;
  PackedWeights weights_;
};

BufferRef PackedWeights::replacement_for(Buffer& plain, BufferRef copy, Unpack unpack,
                                         const Request* request) {
  Entry entry{.copy = std::move(copy)};
  if (request != nullptr) {
    entry.key = request->key;
    entry.other_sources = request->other_sources;
  }
  return std::make_shared<Replacement>(plain, std::move(entry), std::move(unpack));
}

bool PackedWeights::is_replaced_by(const Request& request) const {
  return sole_copy_ != nullptr && sole_copy_->key == request.key &&
         sole_copy_->other_sources == request.other_sources;
}

int64_t PackedWeights::version() {
  static std::atomic<int64_t> last = 0;
  int64_t unset = 0;
  if (version_ == 0) version_.compare_exchange_strong(unset, ++last);
  return version_;
}

PackedWeights::Entry* PackedWeights::find_or_add(const Key& key) {
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  if (known != entries_.end()) return &*known;
  if (entries_.size() == kMaxEntries) return nullptr;
  registry().with_entries.insert(this);
  is_registered_ = true;
  return &entries_.emplace_back(Entry{key});
}

bool PackedWeights::is_free(const Entry& entry, size_t bytes, const Request& request) const {
  for (const Entry& each : entries_) bytes += each.copy ? each.copy->size() : 0;
  return entry.requests >= request.free_from && bytes <= request.free_bytes;
}

PackedWeights::Found PackedWeights::find(const Request& request,
                                         const std::function<BufferRef()>& pack) {
  if (is_replaced_by(request)) return {sole_copy_->copy};
  Found found;
  {
    BufferRef freed_after_unlocking;
    const std::scoped_lock lock(registry().mutex);
    Entry* const entry = find_or_add(request.key);
    // While one thread packs, the others do without and do not wait.
    if (entry == nullptr || entry->is_being_packed) return {};
    const bool is_new = entry->requests == 0 && !entry->copy;
    if (entry->other_sources != request.other_sources) {
      if (entry->copy && entry->is_in_budget) registry().bytes -= entry->copy->size();
      freed_after_unlocking = std::move(entry->copy);
      entry->other_sources = request.other_sources;
      entry->requests = 0;
    }
    found = {entry->copy, entry->requests = std::min(entry->requests + 1, kMostRequests)};
    const bool is_due = found.requests >= kRequestsBeforePacking || (is_new && request.is_urgent);
    if (found.copy || !is_due) return found;
    if (!is_free(*entry, request.bytes, request) && registry().bytes + request.bytes > kMaxBytes)
      return {};
    entry->is_being_packed = true;
  }
  try {
    found.copy = pack();
    ++counter("KeptWeights");
  } catch (const OutOfMemory&) {
    found.copy = nullptr;
  } catch (...) {
    keep(request, nullptr);
    throw;
  }
  keep(request, found.copy);
  return found;
}

// Meanwhile another thread may have cleared the entry, or used up the budget.
void PackedWeights::keep(const Request& request, const BufferRef& copy) {
  const std::scoped_lock lock(registry().mutex);
  const auto entry = std::ranges::find(entries_, request.key, &Entry::key);
  if (entry == entries_.end()) return;
  entry->is_being_packed = false;
  if (!copy || entry->copy || entry->other_sources != request.other_sources) return;
  entry->is_in_budget = !is_free(*entry, copy->size(), request);
  if (entry->is_in_budget && registry().bytes + copy->size() > kMaxBytes) return;
  entry->copy = copy;
  if (entry->is_in_budget) registry().bytes += copy->size();
}

std::vector<PackedWeights::Entry> PackedWeights::take_entries() {
  std::vector<Entry> taken = std::exchange(entries_, {});
  for (const Entry& entry : taken) {
    if (entry.copy && entry.is_in_budget) registry().bytes -= entry.copy->size();
  }
  registry().with_entries.erase(this);
  is_registered_ = false;  // last, since the buffer's owner may then destroy this
  return taken;
}

void PackedWeights::note_change() {
  version_ = 0;
  clear();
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
