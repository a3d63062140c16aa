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

}  // namespace

std::optional<Failure> interpret(const Tape& tape, const std::vector<bool>& wanted,
                                 const std::function<std::string(const Failure&)>& describe) {
  const std::vector<Entry>& entries = tape.entries();
  const std::vector<bool> needed = tape.needed_entries(wanted);
  std::vector<size_t> last_use(wanted.size());
  for (size_t e = 0; e < entries.size(); ++e) {
    if (!needed[e]) continue;
    for (int slot : tape.operands(entries[e])) last_use[slot] = e;
    for (int slot : tape.results(entries[e])) last_use[slot] = e;
  }

  std::optional<Failure> failure;
  std::vector<bool> skipped(wanted.size());
  for (size_t e = 0; e < entries.size(); ++e) {
    const Entry& entry = entries[e];
    if (!needed[e]) continue;
    if (failure && !fills_from_nothing(tape, entry, skipped)) {
      for (int slot : tape.operands(entry)) skipped[slot] = true;
      continue;
    }
    try {
      run_entry(tape, entry);
    } catch (...) {
      if (!failure) failure = {entry.signature, entry.site, std::current_exception()};
    }
    for (const auto slots : {tape.operands(entry), tape.results(entry)}) {
      for (int slot : slots) {
        Cell& cell = *tape.slots()[slot].cell;
        if (last_use[slot] == e && !cell.alive) cell.buffer.reset();
      }
    }
  }

  if (failure) {
    const auto why = std::make_shared<const std::string>(describe(*failure));
    for (const Slot& slot : tape.slots()) {
      if (slot.written && !slot.cell->buffer) slot.cell->failure = why;
    }
  }
  return failure;
}

}  // namespace tarry::trace
