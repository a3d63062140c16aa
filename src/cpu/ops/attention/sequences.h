// Reads the lengths and the block table of a RaggedAttention.
#pragma once

#include "cpu/ops/attention/problem.h"

namespace tarry::cpu::attention {

// Leaves out the sequences that lack queries or keys. Whatever the operands hold, the others lie
// within the arrays, and share no query.
inline std::vector<Sequence> sequences_of(const Problem& p, const Routine::Frame& frame) {
  const auto integers = [&](size_t i) { return p.operand<int32_t>(frame, i).of(0, 0); };
  std::vector<Sequence> sequences;
  int64_t end = 0;
  for (int64_t i = 0; i < p.sequences; ++i) {
    const int64_t keys = std::min<int64_t>(*integers(3).at(0, i), p.keys * p.most_pages);
    if (!p.attrs.paged) {
      if (keys > 0) sequences.push_back({i, p.queries, keys});
      continue;
    }
    const int64_t start = end;
    end = std::clamp<int64_t>(*integers(4).at(0, i), start, p.queries);
    // A query that would come before the first key sees nothing.
    const int64_t queries = std::min(end - start, keys);
    if (queries <= 0) continue;
    const int64_t too_old =
        p.attrs.window > 0 ? std::max<int64_t>(keys - queries + 1 - p.attrs.window, 0) : 0;
    sequences.push_back({.batch = 0,
                         .queries = queries,
                         .keys = keys - too_old,
                         .first_query = end - queries,
                         .first_key = too_old,
                         .last_key_of_first_query = keys - too_old - queries,
                         .pages = integers(5).from(i, 0)});
  }
  return sequences;
}

}  // namespace tarry::cpu::attention
