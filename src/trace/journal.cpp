#include "trace/journal.h"

#include <algorithm>

#include "trace/tape/collective.h"

namespace tarry::trace {

// The program may overwrite what a call gave it, so the journal keeps copies.
void Journal::call(const runtime::HostOp& op, int origin, std::span<std::byte* const> storages,
                   const runtime::RuntimeScalar* runtime_scalars,
                   std::span<runtime::BufferRef> results) {
  const Entry& entry = tape_.entries()[origin];
  if (!entry.signature->external) return op.call(storages, runtime_scalars, results);
  // Copying every reduced gradient in every step would be slow, and is needless when no later op
  // can fail.
  if (is_collective(*entry.signature) && !may_fail_after(origin)) {
    is_complete_ = false;
    return op.call(storages, runtime_scalars, results);
  }
  Record& record = records_[origin];
  try {
    op.call(storages, runtime_scalars, results);
    for (size_t i = 0; i < storages.size(); ++i) {
      if (entry.signature->operands[i].written)
        record.values.push_back(
            runtime::copy_of(storages[i], tape_.slots()[tape_.operands(entry)[i]].bytes));
    }
    for (const runtime::BufferRef& result : results)
      record.values.push_back(runtime::copy_of(result->data(), result->size()));
  } catch (...) {
    record.error = std::current_exception();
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

const Journal::Record* Journal::find(int entry) const {
  const auto found = records_.find(entry);
  return found == records_.end() ? nullptr : &found->second;
}

}  // namespace tarry::trace
