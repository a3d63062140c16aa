#include "trace/interpreter.h"

#include <algorithm>

namespace tarry::trace {
namespace {

using runtime::BufferRef;

void run_entry(const Tape& tape, const Entry& entry) {
  const Signature& signature = *entry.signature;
  const auto slots = tape.operands(entry);
  const auto buffer_of = [&](size_t i) -> BufferRef& {
    return tape.slots()[slots[i]].cell->buffer;
  };
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!buffer_of(i)) buffer_of(i) = runtime::allocate(tape.slots()[slots[i]].cell->bytes);
    if (signature.operands[i].written) runtime::make_exclusive(buffer_of(i));
  }
  std::vector<std::byte*> storages(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) storages[i] = buffer_of(i)->data();
  std::vector<BufferRef> results(signature.results.size());
  signature.call(storages, tape.words().data() + entry.first_word, results);
  for (size_t i = 0; i < results.size(); ++i) {
    tape.slots()[tape.results(entry)[i]].cell->buffer = std::move(results[i]);
  }
}

bool fills_from_nothing(const Tape& tape, const Entry& entry, const std::vector<bool>& skipped) {
  const auto slots = tape.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (entry.signature->operands[i].read || tape.slots()[slots[i]].cell->buffer ||
        skipped[slots[i]]) {
      return false;
    }
  }
  return entry.signature->results.empty();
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

std::optional<Failure> interpret(const Tape& tape, const std::vector<bool>& wanted,
                                 const runtime::Monitor& monitor) {
  const std::vector<bool> needed = tape.needed_entries(wanted);
  const std::vector<size_t> last_use = last_uses(tape, needed);
  std::optional<Failure> failure;
  std::vector<bool> skipped(wanted.size());
  for (size_t e = 0; e < needed.size(); ++e) {
    const Entry& entry = tape.entries()[e];
    if (!needed[e]) continue;
    if (failure && !fills_from_nothing(tape, entry, skipped)) {
      for (int slot : tape.operands(entry)) skipped[slot] = true;
      continue;
    }
    try {
      const auto run = [&] { run_entry(tape, entry); };
      monitor ? monitor({entry.signature->name(), {static_cast<int>(e)}}, run) : run();
    } catch (...) {
      if (!failure) failure = {entry.signature, entry.site, std::current_exception()};
    }
    for (int slot : tape.uses(entry)) {
      Cell& cell = *tape.slots()[slot].cell;
      if (last_use[slot] == e && !cell.alive) cell.buffer.reset();
    }
  }
  return failure;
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
      const int64_t bytes = tape.slots()[slot].cell->bytes;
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
