#include "trace/journal.h"

#include <algorithm>

#include "trace/tape/collective.h"

namespace tarry::trace {

// The program may overwrite what a call gave it, so the journal keeps copies.
void Journal::call(const runtime::HostOp& op, int origin, std::span<std::byte* const> storages,
                   const runtime::Word* words, std::span<runtime::BufferRef> results) {
  const Entry& entry = tape_.entries()[origin];
  if (!entry.signature->external) return op.call(storages, words, results);
  // Gradients are too large to copy at every step against a failure that no op can cause.
  if (is_collective(*entry.signature) && !may_fail_after(origin)) {
    is_complete_ = false;
    return op.call(storages, words, results);
  }
  Outcome& outcome = outcomes_[origin];
  try {
    op.call(storages, words, results);
    for (size_t i = 0; i < storages.size(); ++i) {
      if (entry.signature->operands[i].written)
        outcome.values.push_back(
            runtime::copy_of(storages[i], tape_.slots()[tape_.operands(entry)[i]].bytes));
    }
    for (const runtime::BufferRef& result : results)
      outcome.values.push_back(runtime::copy_of(result->data(), result->size()));
  } catch (...) {
    outcome.error = std::current_exception();
    throw;
  }
}

bool Journal::may_fail_after(int entry) {
  if (!last_fallible_) {
    const auto& entries = tape_.entries();
    const auto last = std::find_if(entries.rbegin(), entries.rend(), [](const Entry& each) {
      return !is_collective(*each.signature) &&
             (each.signature->effectful || !each.signature->fragment);
    });
    last_fallible_ = static_cast<int>(entries.rend() - last) - 1;
  }
  return entry < *last_fallible_;
}

const Journal::Outcome* Journal::find(int entry) const {
  const auto found = outcomes_.find(entry);
  return found == outcomes_.end() ? nullptr : &found->second;
}

}  // namespace tarry::trace
