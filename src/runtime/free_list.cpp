#include "runtime/free_list.h"

namespace tarry::runtime {

size_t FreeList::remove(Ranges::iterator range) {
  const size_t size = range->second;
  by_size_.erase({size, range->first});
  by_start_.erase(range);
  return size;
}

std::optional<size_t> FreeList::take(size_t size) {
  const auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end()) return std::nullopt;
  const size_t start = best->second;
  const size_t rest = remove(by_start_.find(start)) - size;
  if (rest > 0) give(start + size, rest);
  return start;
}

void FreeList::give(size_t start, size_t size) {
  const size_t before = take_ending_at(start);
  start -= before;
  size += before;
  if (const auto next = by_start_.find(start + size); next != by_start_.end()) size += remove(next);
  by_start_.emplace(start, size);
  by_size_.emplace(size, start);
}

size_t FreeList::take_ending_at(size_t end) {
  auto range = by_start_.lower_bound(end);
  if (range == by_start_.begin()) return 0;
  --range;
  return range->first + range->second == end ? remove(range) : 0;
}

}  // namespace tarry::runtime
