#include "trace/tape/tape.h"

#include "trace/tape/collective.h"

namespace tarry::trace {

void Tape::append(const OpCall& call) {
  const std::vector<Operand>& operands = call.signature->operands;
  if (entries_.empty()) recording_ = {};
  entries_.push_back({call.signature, static_cast<uint32_t>(uses_.size()),
                      static_cast<uint32_t>(runtime_scalars_.size()), call.site,
                      LazyStorage::next_serial()});
  runtime_scalars_.insert(runtime_scalars_.end(), call.runtime_scalars.begin(),
                          call.runtime_scalars.end());
  has_effects_ |= call.signature->effectful;
  if (call.signature->external) {
    (is_collective(*call.signature) ? has_collectives_ : calls_user_code_) = true;
  } else {
    checks_values_ |= !call.is_screened && (call.signature->effectful || !call.signature->fragment);
  }
  for (size_t i = 0; i < call.storages.size(); ++i) {
    const int slot = slot_of(*call.storages[i]);
    slots_[slot].written |= i >= operands.size() || operands[i].written;
    uses_.push_back(slot);
  }
}

int Tape::slot_of(LazyStorage& storage) {
  const auto [entry, added] = slot_numbers_.try_emplace(&storage, slots_.size());
  if (added) {
    slots_.push_back({storage.shared_from_this(), storage.bytes, storage.future != nullptr, false,
                      storage.future});
  }
  return entry->second;
}

int Tape::find(const LazyStorage& storage) const {
  const auto entry = slot_numbers_.find(&storage);
  return entry == slot_numbers_.end() ? -1 : entry->second;
}

void Tape::detach(LazyStorage& storage) {
  const int slot = find(storage);
  if (slot < 0) return;
  auto stand_in = std::make_shared<LazyStorage>(storage.bytes);
  stand_in->alive = false;
  stand_in->sharding = storage.sharding.load();
  slot_numbers_.erase(&storage);
  slots_[slot].storage = std::move(stand_in);
}

std::vector<FutureRef> Tape::take_inputs() {
  recording_nanoseconds = recording_.nanoseconds();
  std::vector<FutureRef> inputs;
  inputs.reserve(slots_.size());
  for (Slot& slot : slots_) inputs.push_back(std::move(slot.input));
  return inputs;
}

void Tape::reserve_like(const Tape& other) {
  entries_.reserve(other.entries_.size());
  slots_.reserve(other.slots_.size());
  slot_numbers_.reserve(other.slots_.size());
  uses_.reserve(other.uses_.size());
  runtime_scalars_.reserve(other.runtime_scalars_.size());
}

std::vector<int32_t> Tape::outputs(const Entry& entry) const {
  std::vector<int32_t> slots(results(entry).begin(), results(entry).end());
  for (size_t i = 0; i < entry.signature->operands.size(); ++i) {
    if (entry.signature->operands[i].written) slots.push_back(operands(entry)[i]);
  }
  return slots;
}

std::vector<bool> Tape::pending_among(const std::vector<const LazyStorage*>& storages) const {
  std::vector<bool> pending(slots_.size());
  for (const LazyStorage* storage : storages) {
    if (writes(*storage)) pending[find(*storage)] = true;
  }
  return pending;
}

std::vector<bool> Tape::live_results() const {
  std::vector<bool> live(slots_.size());
  for (size_t s = 0; s < live.size(); ++s) live[s] = slots_[s].written && slots_[s].storage->alive;
  return live;
}

// Goes backwards. At each entry, `wanted` has the slots whose current value something later reads.
std::vector<bool> Tape::needed_entries(std::vector<bool> wanted, bool with_effects) const {
  std::vector<bool> needed(entries_.size());
  for (size_t e = entries_.size(); e-- > 0;) {
    const Signature& signature = *entries_[e].signature;
    const auto slots = operands(entries_[e]);
    bool used = with_effects && signature.effectful;
    for (int slot : results(entries_[e])) used |= wanted[slot];
    for (size_t i = 0; i < slots.size(); ++i)
      used |= signature.operands[i].written && wanted[slots[i]];
    if (!used) continue;
    needed[e] = true;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (signature.operands[i].overwrites(slots_[slots[i]].bytes)) wanted[slots[i]] = false;
    }
    for (size_t i = 0; i < slots.size(); ++i) {
      if (signature.operands[i].read) wanted[slots[i]] = true;
    }
  }
  return needed;
}

}  // namespace tarry::trace
