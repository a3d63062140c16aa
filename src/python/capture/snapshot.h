// Hashes of small ranges of memory, to tell quickly whether any has changed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tarry::python::capture {

// Ranges are compared in the order in which they were added, and none is read after one differs. So
// a range may lie in an object that only an earlier range keeps alive. The hash of a single word,
// such as a pointer, is exact.
class Snapshot {
 public:
  // `bytes` is a multiple of a word.
  void add(const void* address, size_t bytes);
  void add_between(const void* first, const void* end) {
    add(first, static_cast<const char*>(end) - static_cast<const char*>(first));
  }
  // The word that starts with a field.
  template <class Field>
  void add(const Field* field) {
    add(static_cast<const void*>(field), sizeof(uint64_t));
  }

  size_t size() const { return ranges_.size(); }
  void truncate(size_t ranges) { ranges_.resize(ranges); }

  // Of the addresses and the contents of the ranges from `first` on.
  uint64_t hash_from(size_t first) const;
  // Whether the ranges from `first` up to `end` are as they were.
  bool matches(size_t first, size_t end) const;

 private:
  // Comparing is bound by memory, so this is kept to two words.
  struct Range {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const char* first() const { return reinterpret_cast<const char*>(address); }
    uint64_t hash_now() const;

    uint64_t address : 56;
    uint64_t words : 8;
    uint64_t hash;
  };

  std::vector<Range> ranges_;
};

}  // namespace tarry::python::capture
