#include "trace/journal.h"

namespace tarry::trace {

// The program may overwrite what a call gave it, so the journal keeps copies.
void Journal::call(const runtime::HostOp& op, int origin, std::span<std::byte* const> storages,
                   const runtime::Word* words, std::span<runtime::BufferRef> results) {
  const Entry& entry = tape_.entries()[origin];
  if (!entry.signature->external) return op.call(storages, words, results);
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

const Journal::Outcome* Journal::find(int entry) const {
  const auto found = outcomes_.find(entry);
  return found == outcomes_.end() ? nullptr : &found->second;
}

}  // namespace tarry::trace
