#include "trace/program_cache.h"

#include <algorithm>

#include "ir/hash.h"

namespace tarry::trace {

GraphKey::GraphKey(const Tape& tape, const ir::Placement* placement) {
  runtime_scalars.reserve(5 * tape.entries().size() + tape.slots().size());
  runtime_scalars.insert(
      runtime_scalars.end(),
      {placement != nullptr ? 1 : 0, static_cast<int64_t>(tape.sizes), std::ssize(tape.entries())});
  for (const Entry& entry : tape.entries()) {
    runtime_scalars.push_back(static_cast<int64_t>(entry.signature->id));
    hash = mix(hash, entry.signature->fingerprint);
    structure = mix(structure, entry.signature->op_id);
    // A result always takes the next free slot, so only the operands' slots say anything.
    for (int slot : tape.operands(entry)) {
      runtime_scalars.push_back(slot);
      hash = mix(hash, slot);
      structure = mix(structure, slot);
    }
  }
  for (const Slot& slot : tape.slots()) {
    runtime_scalars.push_back(2 * slot.bytes + (slot.is_input ? 1 : 0));
    hash = mix(hash, runtime_scalars.back());
  }
  if (placement == nullptr) return;
  const size_t plain = runtime_scalars.size();
  const ir::Numerics& numerics = placement->numerics;
  runtime_scalars.insert(runtime_scalars.end(),
                         {placement->partitions, static_cast<int64_t>(numerics.matmuls),
                          static_cast<int64_t>(numerics.cudnn_convolutions),
                          numerics.is_deterministic ? 1 : 0, std::ssize(tape.iteration_marks)});
  runtime_scalars.insert(runtime_scalars.end(), tape.iteration_marks.begin(),
                         tape.iteration_marks.end());
  // A graph with none of this has one hash on every backend.
  if (*placement == ir::Placement() && tape.iteration_marks.empty()) return;
  for (size_t w = plain; w < runtime_scalars.size(); ++w) hash = mix(hash, runtime_scalars[w]);
  for (const ir::Sharding* sharding : placement->shardings) {
    runtime_scalars.push_back(sharding != nullptr ? sharding->id : -1);
    hash = mix(hash, sharding != nullptr ? sharding->fingerprint : 0);
  }
}

VariantRef CachedGraph::covering(const std::vector<bool>& wanted,
                                 std::span<const runtime::RuntimeScalar> runtime_scalars) const {
  const auto holds = [&](const Assumption& assumption) {
    return assumption.holds(runtime_scalars);
  };
  VariantRef best;
  size_t least = wanted.size() + 1;
  for (const VariantRef& variant : variants) {
    size_t extra = 0;
    for (size_t s = 0; s < wanted.size() && extra < least; ++s) {
      if (variant->computes[s] != wanted[s]) extra = wanted[s] ? least : extra + 1;
    }
    if (extra >= least || !std::ranges::all_of(variant->assumptions, holds)) continue;
    best = variant;
    least = extra;
  }
  return best;
}

int CachedGraph::note_variations(std::span<const runtime::RuntimeScalar> runtime_scalars) {
  int first = -1;
  for (const Assumption& assumption : variants.back()->assumptions) {
    if (assumption.holds(runtime_scalars)) continue;
    has_varied.resize(runtime_scalars.size());
    has_varied[assumption.scalar] = true;
    if (first < 0) first = assumption.scalar;
  }
  return first;
}

void CachedGraph::add(VariantRef variant) {
  if (variants.size() == kMaxVariants) variants.erase(variants.begin());
  variants.push_back(std::move(variant));
}

CachedGraph& ProgramCache::insert(const GraphKey& key, std::shared_ptr<const Outline> outline) {
  // Shapes that never come again must not fill memory. So a graph is charged as one of 256 at its
  // first miss, and as one of kMaxGraphs only if it comes back after being dropped.
  constexpr size_t kMaxNewGraphs = 256;
  const size_t least = kMaxOps / (repeats(key.hash) ? kMaxGraphs : kMaxNewGraphs);
  const size_t weight = std::max(outline->ops.size(), least);
  return graphs_.insert(key, {std::move(outline)}, weight);
}

bool ProgramCache::repeats(uint64_t structure) {
  const bool known = structures_.find(structure) != nullptr;
  structures_.insert(structure, true);
  return known;
}

void ProgramCache::clear() {
  graphs_.clear();
  structures_.clear();
}

}  // namespace tarry::trace
