// The ops that have been recorded and not yet run, in the order in which they were called.
//
// An *entry* is one call of an op. A *slot* is a storage, numbered by its first use on the tape, so
// that two runs of the same code give the same numbers. A *runtime scalar* is an offset or a
// number: it may change from run to run without making a new program.
#pragma once

#include <cstdint>
#include <memory>
#include <memory_resource>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/metrics.h"
#include "trace/tape/frontend.h"
#include "trace/tape/lazy_storage.h"
#include "trace/tape/signature.h"

namespace tarry::trace {

struct Slot {
  std::shared_ptr<LazyStorage> storage;
  int64_t bytes = 0;
  bool is_input = false;  // it had a value at its first use
  bool written = false;
  FutureRef input;  // that value, until a job takes it
};

struct Entry {
  SignatureRef signature;
  uint32_t first_use = 0;             // where its slots start in the tape's list of them
  uint32_t first_runtime_scalar = 0;  // likewise, for its runtime scalars
  Site site = kNoSite;
  uint64_t first_later_storage = 0;  // the serial number of the next storage that was made
};

// One call, as the recorder hands it over.
struct OpCall {
  SignatureRef signature;
  std::span<LazyStorage* const> storages;  // operands, then results
  std::span<const runtime::RuntimeScalar>
      runtime_scalars;  // an offset for each operand, then the scalars
  Site site = kNoSite;
  bool is_screened = false;  // its indices are known to be in range
};

// The entries of one optimizer's step. The step has also advanced its counts on the host, and its
// owner takes that back if a failure skips the entries.
struct Update {
  size_t first = 0;
  size_t end = 0;
  bool follows_checks = false;  // of values, which have yet to be made
  Stream* stream = nullptr;
  std::atomic<Ticket> ticket = 0;  // of its job, once the tape has ended
  std::atomic<bool> was_skipped = false;
};

// A tensor that a dump or an export starts from or ends at.
struct Root {
  const LazyStorage* storage;
  TensorType type;
  int64_t offset;
};

class Tape {
 public:
  void append(const OpCall& call);
  // The storage's slot, which it gets now if it has none.
  int slot_of(LazyStorage& storage);
  // The storage's slot, or -1.
  int find(const LazyStorage& storage) const;
  // For a storage that is about to get a value from elsewhere. The recorded ops keep its old value,
  // and its next use gets a new slot.
  void detach(LazyStorage& storage);
  // Notes that an iteration of a `scan` starts or ends here.
  void mark_iteration() { iteration_marks.push_back(static_cast<int>(entries_.size())); }
  // Ends the recording. Gives, by slot, the values that the tape reads.
  std::vector<FutureRef> take_inputs();
  // Reserves room for as much as `other` has, since the next step is usually like the last.
  void reserve_like(const Tape& other);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<Slot>& slots() const { return slots_; }
  const std::vector<runtime::RuntimeScalar>& runtime_scalars() const { return runtime_scalars_; }
  bool has_effects() const { return has_effects_; }
  // Whether one of its ops may yet object to its operands' values, as to an index out of range.
  bool checks_values() const { return checks_values_; }
  bool has_collectives() const { return has_collectives_; }
  // Whether it calls a custom op, which runs the user's Python.
  bool calls_user_code() const { return calls_user_code_; }
  bool writes(const LazyStorage& storage) const {
    const int slot = find(storage);
    return slot >= 0 && slots_[slot].written;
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
  std::vector<int> iteration_marks;  // entries
  std::vector<std::shared_ptr<Update>> updates;
  double recording_nanoseconds = 0;  // from its first op to its end

 private:
  runtime::Stopwatch recording_;
  std::vector<Entry> entries_;
  std::vector<Slot> slots_;
  std::vector<int32_t> uses_;
  std::vector<runtime::RuntimeScalar> runtime_scalars_;
  bool has_effects_ = false;
  bool checks_values_ = false;
  bool has_collectives_ = false;
  bool calls_user_code_ = false;
  // Kept here, because the tapes of several threads may read one storage.
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<const LazyStorage*, int> slot_numbers_{&memory_};
};

}  // namespace tarry::trace
