#include "trace/program_cache.h"

#include <algorithm>

#include "ir/hash.h"

namespace tarry::trace {

GraphKey::GraphKey(const Tape& tape, int backend) {
  words.reserve(5 * tape.entries().size() + tape.slots().size());
  words.insert(words.end(),
               {backend, static_cast<int64_t>(tape.sizes), std::ssize(tape.entries())});
  for (const Entry& entry : tape.entries()) {
    words.push_back(static_cast<int64_t>(entry.signature->id));
    hash = mix(hash, entry.signature->fingerprint);
    structure = mix(structure, entry.signature->op_id);
    // The slots of results follow from what came before.
    for (int slot : tape.operands(entry)) {
      words.push_back(slot);
      hash = mix(hash, slot);
      structure = mix(structure, slot);
    }
  }
  for (const Slot& slot : tape.slots()) {
    words.push_back(2 * slot.bytes + (slot.is_input ? 1 : 0));
    hash = mix(hash, words.back());
  }
}

VariantRef CachedGraph::covering(const std::vector<bool>& wanted) const {
  VariantRef best;
  size_t least = wanted.size() + 1;
  for (const VariantRef& variant : variants) {
    size_t extra = 0;
    for (size_t s = 0; s < wanted.size() && extra < least; ++s) {
      if (variant->computes[s] != wanted[s]) extra = wanted[s] ? least : extra + 1;
    }
    if (extra >= least) continue;
    best = variant;
    least = extra;
  }
  return best;
}

VariantRef CachedGraph::add(Variant variant) {
  if (variants.size() == kMaxVariants) variants.erase(variants.begin());
  return variants.emplace_back(std::make_shared<Variant>(std::move(variant)));
}

CachedGraph& ProgramCache::insert(const GraphKey& key, std::shared_ptr<const Outline> outline) {
  // A stream of shapes that never come again must not fill memory, so a graph takes its small share
  // only once it has been missed twice.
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
