#include "python/capture/snapshot.h"

#include "ir/hash.h"

namespace tarry::python::capture {

uint64_t Snapshot::Range::hash_now() const {
  uint64_t state = 0;
  for (size_t w = 0; w < words; ++w) {
    uint64_t word = 0;
    std::memcpy(&word, first() + w * sizeof word, sizeof word);
    state = mix(state, word);
  }
  return state;
}

void Snapshot::add(const void* address, size_t bytes) {
  constexpr size_t kMaxBytes = 255 * sizeof(uint64_t);
  for (size_t done = 0; done < bytes; done += kMaxBytes) {
    Range& range =
        ranges_.emplace_back(Range{reinterpret_cast<uintptr_t>(address) + done,
                                   std::min(bytes - done, kMaxBytes) / sizeof(uint64_t)});
    range.hash = range.hash_now();
  }
}

uint64_t Snapshot::hash_from(size_t first) const {
  uint64_t hash = 1;
  for (size_t r = first; r < ranges_.size(); ++r)
    hash = mix(mix(hash, ranges_[r].address), ranges_[r].hash);
  return hash;
}

bool Snapshot::matches(size_t first, size_t end) const {
  // A program's weights push all else out of the caches, so every range comes from memory.
  constexpr size_t kLookAhead = 48;
  constexpr size_t kCacheLine = 64;
  for (size_t r = first; r < end; ++r) {
    const Range& later = ranges_[std::min(r + kLookAhead, ranges_.size() - 1)];
    const size_t last = later.words * sizeof(uint64_t) - 1;
    for (size_t at = 0; at < last; at += kCacheLine) __builtin_prefetch(later.first() + at);
    __builtin_prefetch(later.first() + last);
    if (ranges_[r].hash_now() != ranges_[r].hash) return false;
  }
  return true;
}

}  // namespace tarry::python::capture
