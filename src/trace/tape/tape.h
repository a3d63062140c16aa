// The ops that have been recorded and not yet run, as a flat imperative program over storages.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "trace/tape/frontend.h"
#include "trace/tape/lazy_storage.h"
#include "trace/tape/signature.h"

namespace tarry::trace {

// A storage, numbered by first use.
struct Slot {
  std::shared_ptr<LazyStorage> storage;
  int64_t bytes = 0;
  bool is_input = false;  // it had data when the tape first met it
  bool written = false;
};

struct Entry {
  SignatureRef signature;
  uint32_t first_use = 0;
  uint32_t first_word = 0;
  Site site = kNoSite;
};

// One call, as the recorder hands it over.
struct Call {
  SignatureRef signature;
  std::span<LazyStorage* const> storages;  // operands, then results
  std::span<const runtime::Word> words;    // an offset for each operand, then the scalars
  Site site = kNoSite;
};

// A tensor, for whoever asks about one.
struct Root {
  const LazyStorage* storage;
  TensorType type;
  int64_t offset;
};

class Tape {
 public:
  void append(const Call& call);
  // Makes the tape forget `storage`, which is about to get a new value from outside.
  void detach(LazyStorage& storage);
  // The storage's slot, which it gets now if it has none.
  int slot_of(LazyStorage& storage);
  // Ends the recording: the storages may join another tape.
  void release_storages();
  // Makes room for as much as `other` has.
  void reserve_like(const Tape& other);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<Slot>& slots() const { return slots_; }
  const std::vector<runtime::Word>& words() const { return words_; }
  bool has_effects() const { return has_effects_; }
  bool is_pending(const LazyStorage& storage) const {
    return storage.slot >= 0 && slots_[storage.slot].written;
  }

  // The slots of an entry's operands, and then of its results.
  std::span<const int32_t> uses(const Entry& entry) const {
    return {uses_.data() + entry.first_use,
            entry.signature->operands.size() + entry.signature->results.size()};
  }
  std::span<const int32_t> operands(const Entry& entry) const {
    return uses(entry).first(entry.signature->operands.size());
  }
  std::span<const int32_t> results(const Entry& entry) const {
    return uses(entry).last(entry.signature->results.size());
  }

  // The slots that an entry gives a new value.
  std::vector<int32_t> outputs(const Entry& entry) const;

  // By slot: whether it is written and is one of `storages`.
  std::vector<bool> pending_among(const std::vector<const LazyStorage*>& storages) const;
  // By slot: whether it is written and its storage is still alive.
  std::vector<bool> live_results() const;
  // By entry: whether one of the `wanted` slots, or an effect, depends on it.
  std::vector<bool> needed_entries(std::vector<bool> wanted, bool with_effects = true) const;

  ir::Sizes sizes = ir::Sizes::Fixed;

 private:
  std::vector<Entry> entries_;
  std::vector<Slot> slots_;
  std::vector<int32_t> uses_;
  std::vector<runtime::Word> words_;
  bool has_effects_ = false;
};

}  // namespace tarry::trace
