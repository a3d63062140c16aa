#include "aten/replay/recorded_call.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "aten/device/device.h"
#include "aten/replay/replay.h"

namespace tarry::aten {
namespace {

using trace::LazyStorage;

// Counters wrap around.
uint64_t draws_between(int64_t first, int64_t later) {
  return static_cast<uint64_t>(later) - static_cast<uint64_t>(first);
}

size_t draw_scalar_of(const trace::Entry& entry) {
  return entry.first_runtime_scalar + entry.signature->operands.size() +
         entry.signature->draw_scalar;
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

  int64_t start_of(const LazyStorage& storage) const { return copies_.at(&storage).start; }

  // Offsets then count from where each argument starts, and draws from the call's first.
  void copy_entries() {
    tape->iteration_marks = source_.iteration_marks;
    std::vector<runtime::RuntimeScalar> runtime_scalars = source_.runtime_scalars();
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
          runtime_scalars[entry.first_runtime_scalar + i] -=
              copy.start / operands[i].type.element_bytes;
        storages.push_back(copy.storage.get());
      }
      if (entry.signature->draw_scalar >= 0) {
        runtime::RuntimeScalar* const draw = &runtime_scalars[draw_scalar_of(entry)];
        draw[0] = 0;
        draw[1] = static_cast<int64_t>(draws_between(call_.first_draw.counter, draw[1]));
      }
      const size_t count = operands.size() + entry.signature->scalar_count;
      tape->append({entry.signature, storages,
                    std::span(runtime_scalars).subspan(entry.first_runtime_scalar, count),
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

// Those before the first custom op, and up to the first that writes an argument.
size_t count_repeatable_entries(const trace::Tape& tape, size_t argument_slots) {
  const auto is_argument = [&](int slot) { return std::cmp_less(slot, argument_slots); };
  size_t count = 0;
  for (const trace::Entry& entry : tape.entries()) {
    if (entry.signature->external) break;
    ++count;
    if (std::ranges::any_of(tape.outputs(entry), is_argument)) break;
  }
  return count;
}

bool uploads_in(const trace::Recording& recording, trace::Recording::Range range) {
  const trace::Tape& tape = recording.tape();
  for (size_t e = range.first; e < range.end; ++e) {
    for (const int slot : tape.operands(tape.entries()[e])) {
      if (recording.constant(slot)) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<std::string> RecordedCall::refusal() const {
  if (recording.refusal) return recording.refusal;
  const trace::Tape& tape = recording.tape();
  std::unordered_set<const LazyStorage*> supplied;
  for (const Storages::Storage& each : arguments.all) supplied.insert(&lazy_storage(*each.first));
  for (const auto& saved : saved_arguments) supplied.insert(saved.get());
  const auto is_unguarded = [&](const LazyStorage& storage) {
    return recording.is_older(storage) && !supplied.contains(&storage);
  };
  for (const trace::Entry& entry : tape.entries()) {
    const auto here = [&] { return " at " + tracer().frontend().describe(entry.site); };
    for (const int slot : tape.uses(entry)) {
      const LazyStorage& storage = *tape.slots()[slot].storage;
      if (storage.device != device) return "it uses more than one device" + here();
      if (is_unguarded(storage)) return "it uses a tensor that no guard reaches" + here();
    }
  }
  for (const at::Tensor& result : results) {
    if (is_unguarded(lazy_storage(result))) return "it returns a tensor that no guard reaches";
    if (result.get_device() != device) return "it uses more than one device";
  }
  for (const at::Tensor& argument : arguments.tensors) {
    if (argument.get_device() != device) return "it uses more than one device";
  }
  for (const trace::Recording::Range& step : recording.optimizer_steps) {
    if (uploads_in(recording, step)) return "its optimizer copies a tensor from the CPU";
  }
  const uint64_t draws = draws_between(first_draw.counter, end_of_draws.counter);
  if (first_draw.key != end_of_draws.key || draws > INT64_MAX) return "it seeds the generator";
  for (const trace::Entry& entry : tape.entries()) {
    if (entry.signature->draw_scalar < 0) continue;
    const runtime::RuntimeScalar* const draw = &tape.runtime_scalars()[draw_scalar_of(entry)];
    if (draw[0] != first_draw.key || draws_between(first_draw.counter, draw[1]) >= draws)
      return "it seeds the generator, or draws from one of its own";
  }
  return {};
}

Replay::Replay(const RecordedCall& call)
    : draws_(
          static_cast<int64_t>(draws_between(call.first_draw.counter, call.end_of_draws.counter))),
      optimizer_steps_(call.recording.optimizer_steps),
      device_(call.device) {
  TapeCopier copier(call);
  for (const Storages::Storage& each : call.arguments.all)
    copier.add(lazy_storage(*each.first), true, each.start);
  for (const auto& saved : call.saved_arguments) copier.add(*saved, true);
  const size_t argument_slots = copier.tape->slots().size();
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
  find_varying_scalars(argument_slots);
  repeatable_entries_ = count_repeatable_entries(*tape_, argument_slots);
}

StepScalars::StepScalars(const trace::Tape& tape) {
  for (const trace::Entry& entry : tape.entries()) {
    ops.push_back(entry.signature);
    const auto first = tape.runtime_scalars().begin() + entry.first_runtime_scalar +
                       std::ssize(tape.operands(entry));
    scalars.insert(scalars.end(), first, first + entry.signature->scalar_count);
  }
}

bool StepScalars::copy_into(const trace::Tape& tape, trace::Recording::Range range,
                            std::vector<runtime::RuntimeScalar>& runtime_scalars) const {
  if (ops.size() != range.end - range.first) return false;
  auto next = scalars.begin();
  for (size_t e = 0; e < ops.size(); ++e) {
    const trace::Entry& entry = tape.entries()[range.first + e];
    if (entry.signature != ops[e]) return false;
    std::copy_n(next, ops[e]->scalar_count,
                &runtime_scalars[entry.first_runtime_scalar + ops[e]->operands.size()]);
    next += ops[e]->scalar_count;
  }
  return true;
}

}  // namespace tarry::aten
