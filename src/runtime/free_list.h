// Best-fit bookkeeping of free ranges, shared by the memory pool and the arena planner.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace tarry::runtime {

class FreeList {
 public:
  // Removes `size` units from the smallest range that has them, and returns their start.
  std::optional<size_t> take(size_t size);
  // Adds a range, merging it with its neighbours.
  void give(size_t start, size_t size);
  // Removes the range that ends at `end`, if any, and returns its size.
  size_t take_ending_at(size_t end);
  // Whether one range is exactly this.
  bool has(size_t start, size_t size) const { return by_size_.contains({size, start}); }
  // Each range's start and size.
  const std::map<size_t, size_t>& ranges() const { return by_start_; }

 private:
  using Ranges = std::map<size_t, size_t>;
  size_t remove(Ranges::iterator range);

  Ranges by_start_;
  std::set<std::pair<size_t, size_t>> by_size_;
};

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace tarry::runtime
