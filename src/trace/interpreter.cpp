#include "trace/interpreter.h"

#include <algorithm>
#include <utility>

namespace tarry::trace {
namespace {

using runtime::BufferRef;

// Gives an entry the results that it had in the failed program, without calling it again.
void recall(const Interpretation& run, const Entry& entry, const Journal::Record& record) {
  if (record.error) std::rethrow_exception(record.error);
  auto value = record.values.begin();
  const auto slots = run.tape.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (entry.signature->operands[i].written) run.values[slots[i]] = *value++;
  }
  for (int slot : run.tape.results(entry)) run.values[slot] = *value++;
}

void call_kernel(const Interpretation& run, const Entry& entry) {
  const Signature& signature = *entry.signature;
  const auto slots = run.tape.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    BufferRef& value = run.values[slots[i]];
    if (!value) value = runtime::allocate(run.tape.slots()[slots[i]].bytes);
    if (!value->is_on_host()) value = value->download();
    if (signature.operands[i].written) runtime::make_exclusive(value);
  }
  std::vector<std::byte*> storages(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) storages[i] = run.values[slots[i]]->data();
  std::vector<BufferRef> results(signature.results.size());
  signature.call(storages, run.runtime_scalars.data() + entry.first_runtime_scalar, results);
  for (size_t i = 0; i < results.size(); ++i)
    run.values[run.tape.results(entry)[i]] = std::move(results[i]);
}

void run_entry(const Interpretation& run, int e) {
  const Entry& entry = run.tape.entries()[e];
  const Journal::Record* record = run.journal != nullptr ? run.journal->find(e) : nullptr;
  if (record != nullptr) return recall(run, entry, *record);
  const auto slots = run.tape.operands(entry);
  std::vector<int> uninitialised;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!run.values[slots[i]]) uninitialised.push_back(slots[i]);
  }
  try {
    call_kernel(run, entry);
  } catch (...) {
    // Memory that was allocated for the op to fill must not pass for a value.
    for (int slot : uninitialised) run.values[slot].reset();
    throw;
  }
}

bool fills_from_nothing(const Interpretation& run, const Entry& entry,
                        const std::vector<bool>& skipped) {
  const auto slots = run.tape.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    const bool is_new =
        !run.values[slots[i]] && !run.tape.slots()[slots[i]].is_input && !skipped[slots[i]];
    if (entry.signature->operands[i].read || !is_new) return false;
  }
  return entry.signature->results.empty() && !entry.signature->external;
}

// By slot: the last needed entry that uses it.
std::vector<size_t> last_uses(const Tape& tape, const std::vector<bool>& needed) {
  std::vector<size_t> last(tape.slots().size());
  for (size_t e = 0; e < needed.size(); ++e) {
    if (!needed[e]) continue;
    for (int slot : tape.uses(tape.entries()[e])) last[slot] = e;
  }
  return last;
}

}  // namespace

Outcome interpret(const Interpretation& run, size_t stop_at) {
  const Tape& tape = run.tape;
  const std::vector<bool> needed = tape.needed_entries(run.wanted);
  const std::vector<size_t> last_use = last_uses(tape, needed);
  Outcome outcome{std::min(stop_at, needed.size()), nullptr, std::vector<bool>(run.wanted.size())};
  std::vector<bool> filled_after_stopping(run.wanted.size());
  for (int e = 0; e < std::ssize(needed); ++e) {
    const Entry& entry = tape.entries()[e];
    if (!needed[e]) continue;
    const bool has_stopped =
        std::cmp_greater_equal(e, outcome.stopped_at) || (!run.omitted.empty() && run.omitted[e]);
    const auto skip = [&] {
      for (int slot : tape.outputs(entry)) {
        outcome.missed_a_write[slot] = true;
        if (filled_after_stopping[slot]) run.values[slot].reset();
      }
    };
    if (has_stopped && !fills_from_nothing(run, entry, outcome.missed_a_write)) {
      skip();
      continue;
    }
    if (has_stopped) {
      for (int slot : tape.operands(entry)) filled_after_stopping[slot] = true;
    }
    try {
      const auto act = [&] { run_entry(run, e); };
      run.monitor ? run.monitor({entry.signature->name(), {e}}, act) : act();
    } catch (...) {
      skip();
      if (!has_stopped) {
        outcome.stopped_at = e;
        outcome.error = std::current_exception();
      }
    }
    for (int slot : tape.uses(entry)) {
      if (std::cmp_equal(last_use[slot], e) && !run.wanted[slot]) run.values[slot].reset();
    }
  }
  return outcome;
}

runtime::MemoryUse interpreter_memory(const Tape& tape, const std::vector<bool>& wanted) {
  const std::vector<bool> needed = tape.needed_entries(wanted);
  const std::vector<size_t> last_use = last_uses(tape, needed);
  runtime::MemoryUse use;
  std::vector<bool> met(wanted.size());
  int64_t temporary = 0;
  for (size_t e = 0; e < needed.size(); ++e) {
    if (!needed[e]) continue;
    int64_t dying = 0;
    for (int slot : tape.uses(tape.entries()[e])) {
      const bool is_input = tape.slots()[slot].is_input;
      const int64_t bytes = tape.slots()[slot].bytes;
      const bool is_temporary = !is_input && !wanted[slot];
      if (is_temporary && last_use[slot] == e) dying += bytes;
      if (met[slot]) continue;
      met[slot] = true;
      if (is_input) use.inputs += bytes;
      if (wanted[slot]) use.outputs += bytes;
      if (is_input && wanted[slot]) use.aliased += bytes;
      if (is_temporary) temporary += bytes;
    }
    use.temporaries = std::max(use.temporaries, temporary);
    temporary = std::max<int64_t>(temporary - dying, 0);
  }
  return use;
}

}  // namespace tarry::trace
