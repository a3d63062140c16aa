#include "aten/record/recorded_call.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "aten/record/replay.h"

namespace tarry::aten {
namespace {

using trace::LazyStorage;

// Counters wrap around.
uint64_t draws_between(int64_t first, int64_t later) {
  return static_cast<uint64_t>(later) - static_cast<uint64_t>(first);
}

size_t draw_word_of(const trace::Entry& entry) {
  return entry.first_word + entry.signature->operands.size() + entry.signature->draw_word;
}

// Copies a tape onto storages of its own, so that it keeps none of the user's memory alive.
class TapeCopier {
 public:
  explicit TapeCopier(const RecordedCall& call) : call_(call), source_(call.recording.tape()) {}

  // Gives the storage the next slot, unless it has one.
  int add(const LazyStorage& storage, bool is_supplied, int64_t start = 0) {
    const auto [entry, is_new] = copies_.try_emplace(&storage);
    Copy& copy = entry->second;
    if (is_new) {
      copy = {std::make_shared<LazyStorage>(storage.bytes, storage.device), start};
      if (!is_supplied) copy.storage->sharding = storage.sharding.load();
      const int slot = source_.find(storage);
      runtime::BufferRef constant;
      if (!is_supplied && slot >= 0) constant = call_.recording.constant(slot);
      if (!is_supplied && slot < 0 && storage.future) constant = storage.future->value();
      if (is_supplied || constant)
        copy.storage->future = std::make_shared<trace::FutureBuffer>(std::move(constant));
    }
    return tape->slot_of(*copy.storage);
  }

  bool has(const LazyStorage& storage) const { return copies_.contains(&storage); }
  int64_t start_of(const LazyStorage& storage) const { return copies_.at(&storage).start; }

  // Offsets then count from where each argument starts, and draws from the call's first.
  void copy_entries() {
    tape->iteration_marks = source_.iteration_marks;
    std::vector<runtime::Word> words = source_.words();
    std::vector<LazyStorage*> storages;
    for (const trace::Entry& entry : source_.entries()) {
      const std::vector<trace::Operand>& operands = entry.signature->operands;
      storages.clear();
      for (int slot : source_.uses(entry)) {
        const LazyStorage& original = *source_.slots()[slot].storage;
        add(original, false);
        const Copy& copy = copies_.at(&original);
        if (const size_t i = storages.size();
            i < operands.size() && operands[i].type.span_bytes() > 0)
          words[entry.first_word + i] -= copy.start / operands[i].type.element_bytes;
        storages.push_back(copy.storage.get());
      }
      if (entry.signature->draw_word >= 0) {
        runtime::Word* const draw = &words[draw_word_of(entry)];
        draw[0] = 0;
        draw[1] = static_cast<int64_t>(draws_between(call_.first_draw.counter, draw[1]));
      }
      const size_t count = operands.size() + entry.signature->scalar_words;
      tape->append({entry.signature, storages, std::span(words).subspan(entry.first_word, count),
                    entry.site});
    }
  }

  const std::shared_ptr<trace::Tape> tape = std::make_shared<trace::Tape>();

 private:
  struct Copy {
    std::shared_ptr<LazyStorage> storage;
    int64_t start = 0;  // of an argument, in bytes
  };

  const RecordedCall& call_;
  const trace::Tape& source_;
  std::unordered_map<const LazyStorage*, Copy> copies_;
};

bool have_same_value(const trace::Slot& a, const trace::Slot& b) {
  if (a.bytes != b.bytes || a.is_input != b.is_input) return false;
  if (!a.is_input || (!a.input->buffer && !b.input->buffer)) return true;
  if (!a.input->buffer || !b.input->buffer) return false;
  return a.bytes == 0 || std::memcmp(runtime::on_host(a.input->buffer)->data(),
                                     runtime::on_host(b.input->buffer)->data(), a.bytes) == 0;
}

// From an entry of `tape` into `words`, which are those of the tape that has the entry `to`.
void copy_scalars(const trace::Tape& tape, const trace::Entry& from, const trace::Entry& to,
                  std::vector<runtime::Word>& words) {
  const size_t offsets = from.signature->operands.size();
  std::copy_n(tape.words().data() + from.first_word + offsets, from.signature->scalar_words,
              words.data() + to.first_word + offsets);
}

}  // namespace

LazyStorages RecordedCall::kept() const {
  std::unordered_set<const LazyStorage*> returned;
  for (const at::Tensor& result : results) returned.insert(&lazy_storage(result));
  for (const auto& saved : saved_results) returned.insert(saved.get());
  LazyStorages storages;
  for (const trace::Slot& slot : recording.tape().slots()) {
    if (slot.storage->alive && !recording.is_older(*slot.storage) &&
        !returned.contains(slot.storage.get())) {
      storages.push_back(slot.storage);
    }
  }
  return storages;
}

std::optional<std::string> RecordedCall::refusal() const {
  if (recording.refusal) return recording.refusal;
  const trace::Tape& tape = recording.tape();
  for (const trace::Slot& slot : tape.slots()) {
    if (slot.storage->device != device) return "it uses more than one device";
  }
  const uint64_t draws = draws_between(first_draw.counter, end_of_draws.counter);
  if (first_draw.key != end_of_draws.key || draws > INT64_MAX) return "it seeds the generator";
  for (const trace::Entry& entry : tape.entries()) {
    if (entry.signature->draw_word < 0) continue;
    const runtime::Word* const draw = &tape.words()[draw_word_of(entry)];
    if (draw[0] != first_draw.key || draws_between(first_draw.counter, draw[1]) >= draws)
      return "it seeds the generator, or draws from one of its own";
  }
  return {};
}

Replay::Replay(const RecordedCall& call)
    : draws_(
          static_cast<int64_t>(draws_between(call.first_draw.counter, call.end_of_draws.counter))),
      stretches_(call.recording.stretches),
      device_(call.device) {
  TapeCopier copier(call);
  for (const Storages::Storage& each : call.arguments.all)
    copier.add(lazy_storage(*each.first), true, each.start);
  for (const auto& saved : call.saved_arguments) copier.add(*saved, true);
  const size_t argument_slots = copier.tape->slots().size();
  for (const trace::Slot& slot : call.recording.tape().slots()) {
    if (!call.recording.is_older(*slot.storage) || copier.has(*slot.storage)) continue;
    copier.add(*slot.storage, true);
    closed_over_.push_back(slot.storage);
  }
  copier.copy_entries();
  for (const at::Tensor& result : call.results) {
    const LazyStorage& storage = lazy_storage(result);
    const int slot = copier.add(storage, false);
    const int64_t start = copier.start_of(storage) / static_cast<int64_t>(result.itemsize());
    results_.push_back(
        {.slot = slot, .meta = Meta::of(result), .offset = result.storage_offset() - start});
  }
  for (const auto& saved : call.saved_results)
    results_.push_back(
        {.slot = copier.add(*saved, false), .meta = {at::kByte, {saved->bytes}, {1}}});
  tape_ = copier.tape;
  find_wanted_slots(argument_slots);
  find_varying_words(argument_slots);
}

bool Replay::repeats(const Replay& other) const {
  const trace::Tape& theirs = *other.tape_;
  const auto is_same_storage = [](const auto& a, const auto& b) {
    return !a.owner_before(b) && !b.owner_before(a);
  };
  const auto is_same_call = [&](const trace::Entry& a, const trace::Entry& b) {
    return a.signature == b.signature && std::ranges::equal(tape_->uses(a), theirs.uses(b));
  };
  if (results_ != other.results_ || stretches_ != other.stretches_ || draws_ != other.draws_ ||
      !std::ranges::equal(closed_over_, other.closed_over_, is_same_storage) ||
      !std::ranges::equal(tape_->entries(), theirs.entries(), is_same_call) ||
      !std::ranges::equal(tape_->slots(), theirs.slots(), have_same_value)) {
    return false;
  }
  std::vector<runtime::Word> words = tape_->words();
  for (const trace::Recording::Stretch& stretch : stretches_) {
    for (size_t e = stretch.first; e < stretch.end; ++e)
      copy_scalars(theirs, theirs.entries()[e], tape_->entries()[e], words);
  }
  return words == theirs.words();
}

std::vector<runtime::Word> Replay::words_with(std::span<const trace::Tape* const> stretches) const {
  std::vector<runtime::Word> words = tape_->words();
  for (size_t i = 0; i < stretches_.size(); ++i) {
    const std::vector<trace::Entry>& fresh = stretches[i]->entries();
    if (fresh.size() != stretches_[i].end - stretches_[i].first) return {};
    for (size_t e = 0; e < fresh.size(); ++e) {
      const trace::Entry& entry = tape_->entries()[stretches_[i].first + e];
      if (entry.signature != fresh[e].signature) return {};
      copy_scalars(*stretches[i], fresh[e], entry, words);
    }
  }
  return words;
}

}  // namespace tarry::aten
