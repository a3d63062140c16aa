#include "trace/tape/lower.h"

#include "trace/tape/lowerer.h"

namespace tarry::trace {

ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, const runtime::Backend& backend,
                bool with_effects, const Sample& sample, std::vector<Assumption>* assumptions) {
  Lowerer lowerer(tape, backend.is_on_host() ? Lowerer::Target::Host : Lowerer::Target::Accelerator,
                  sample);
  lowerer.add_entries(wanted, with_effects);
  std::vector<ir::ValueId> outputs;
  for (int s = 0; s < std::ssize(wanted); ++s) {
    if (wanted[s]) outputs.push_back(lowerer.output(s));
  }
  if (assumptions != nullptr) *assumptions = std::move(lowerer.assumptions);
  return std::move(lowerer).finish(outputs);
}

ir::Graph lower_for_compiled_model(const Tape& tape, const std::vector<int>& results) {
  Lowerer lowerer(tape, Lowerer::Target::Compiled, {});
  std::vector<bool> wanted(tape.slots().size());
  for (const int slot : results) wanted[slot] = true;
  lowerer.add_entries(wanted, true);
  std::vector<ir::ValueId> outputs;
  for (const int slot : results) outputs.push_back(lowerer.output(slot));
  return std::move(lowerer).finish(outputs);
}

ir::Graph lower_standalone(const Tape& tape, const std::vector<Root>& inputs,
                           const std::vector<Root>& results, bool with_effects,
                           const Sample& sample, bool takes_seed) {
  Lowerer lowerer(tape, Lowerer::Target::Standalone, sample);
  if (takes_seed) lowerer.take_seed(kSeedInput);
  std::vector<bool> wanted(tape.slots().size());
  for (const Root& input : inputs) lowerer.read(input);
  for (const Root& result : results) {
    if (const int slot = lowerer.slot_of(*result.storage); slot < std::ssize(wanted))
      wanted[slot] = true;
  }
  lowerer.add_entries(wanted, with_effects);
  std::vector<ir::ValueId> outputs;
  for (const Root& result : results) outputs.push_back(lowerer.read(result));
  return std::move(lowerer).finish(outputs);
}

ir::Placement placement_of(const Tape& tape, std::span<const FutureRef> data,
                           std::span<const ir::Sharding* const> chosen) {
  ir::Placement placement;
  for (size_t s = 0; LazyStorage::any_is_sharded && s < tape.slots().size(); ++s) {
    const Slot& slot = tape.slots()[s];
    const ir::Sharding* sharding = chosen.empty() ? slot.storage->sharding.load() : chosen[s];
    const FutureRef& value = data.empty() ? slot.input : data[s];
    const ir::Sharding* const found =
        sharding == nullptr && value ? value->sharding.load() : nullptr;
    // A replicated input is taken like any other, so that a second step has the key of the first.
    if (found != nullptr) placement.partitions = static_cast<int>(found->devices.size());
    if (found != nullptr && !found->is_replicated()) sharding = found;
    if (sharding == nullptr || sharding->devices.size() == 1) continue;
    placement.partitions = static_cast<int>(sharding->devices.size());
    placement.shardings.resize(s + 1);
    placement.shardings[s] = sharding;
  }
  return placement;
}

std::vector<Root> roots_of(const Tape& tape, const std::vector<bool>& wanted) {
  std::vector<const TensorType*> last(wanted.size());
  for (const Entry& entry : tape.entries()) {
    const std::vector<const TensorType*> types = entry.signature->outputs();
    const std::vector<int32_t> slots = tape.outputs(entry);
    for (size_t i = 0; i < slots.size(); ++i) last[slots[i]] = types[i];
  }
  std::vector<Root> roots;
  for (size_t s = 0; s < wanted.size(); ++s) {
    if (!wanted[s]) continue;
    const Slot& slot = tape.slots()[s];
    Root& root = roots.emplace_back(Root{slot.storage.get(), *last[s], 0});
    if (!root.type.fills(slot.bytes))
      root.type.layout = {{slot.bytes / root.type.element_bytes}, {1}};
  }
  return roots;
}

}  // namespace tarry::trace
