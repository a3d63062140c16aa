// The bytes that a run has overwritten while it could still fail.
#pragma once

#include <cstring>
#include <span>
#include <vector>

namespace tarry::cpu {

// Puts them back when it is destroyed, unless it has been cleared.
class UndoLog {
 public:
  UndoLog() = default;
  UndoLog(const UndoLog&) = delete;
  UndoLog& operator=(const UndoLog&) = delete;
  ~UndoLog() {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry)
      std::memcpy(entry->place.data(), saved_.data() + entry->start, entry->place.size());
  }

  void save(std::span<std::byte> place) {
    saved_.insert(saved_.end(), place.begin(), place.end());
    entries_.push_back({place, saved_.size() - place.size()});
  }
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    std::span<std::byte> place;
    size_t start;  // in `saved_`
  };

  std::vector<Entry> entries_;
  std::vector<std::byte> saved_;
};

}  // namespace tarry::cpu
