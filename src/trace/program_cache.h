// Compiled programs, by the tape that they came from.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/lru.h"
#include "trace/debug/recompiles.h"
#include "trace/tape/assumptions.h"

namespace tarry::trace {

// All of a tape that its program depends on: the ops, which of them share storages, and the
// storages' sizes. Offsets and scalars are left out, since a program takes them as arguments.
struct GraphKey {
  // Only a program for an accelerator has a `placement`.
  explicit GraphKey(const Tape& tape, const ir::Placement* placement = nullptr);

  std::vector<int64_t> runtime_scalars;
  uint64_t hash = 0;       // the same in every process
  uint64_t structure = 0;  // a hash of the ops and their wiring alone, without shapes

  bool operator==(const GraphKey& other) const {
    return hash == other.hash && runtime_scalars == other.runtime_scalars;
  }
  struct Hash {
    size_t operator()(const GraphKey& key) const { return key.hash; }
  };
};

// A graph's program for one set of results. Which results the user still holds can differ from run
// to run, and a program does not store the others.
struct Variant {
  std::vector<bool> computes;  // by slot; the outputs are in this order
  std::shared_ptr<const runtime::Executable> executable;
  bool is_segmented = false;  // see segments.h
  std::vector<Assumption> assumptions;
};

using VariantRef = std::shared_ptr<const Variant>;

struct CachedGraph {
  static constexpr size_t kMaxVariants = 8;

  // The variant that computes all the `wanted` slots and the fewest others, or null.
  VariantRef covering(const std::vector<bool>& wanted,
                      std::span<const runtime::RuntimeScalar> runtime_scalars = {}) const;
  // Notes the runtime scalars that break an assumption of the latest variant, and gives the first,
  // or -1.
  int note_variations(std::span<const runtime::RuntimeScalar> runtime_scalars);
  void add(VariantRef variant);

  // It also keeps the signatures alive, and with them the ids that the key is made of.
  std::shared_ptr<const Outline> outline;
  std::vector<VariantRef> variants;
  int segmented_runs = 0;
  std::vector<bool> has_varied;  // by runtime scalar
};

class ProgramCache {
 public:
  // The cache holds this many ops. A small graph is charged more than its ops, so that the number
  // of graphs is bounded too.
  static constexpr size_t kMaxOps = size_t{1} << 19;
  static constexpr size_t kMaxGraphs = 2048;

  CachedGraph* find(const GraphKey& key) { return graphs_.find(key); }
  CachedGraph& insert(const GraphKey& key, std::shared_ptr<const Outline> outline);
  // Notes this hash, and says whether it had been noted before.
  bool repeats(uint64_t structure);

  size_t size() const { return graphs_.size(); }
  void clear();

 private:
  runtime::Lru<GraphKey, CachedGraph, GraphKey::Hash> graphs_{kMaxOps};
  runtime::Lru<uint64_t, bool> structures_{4 * kMaxGraphs};
};

}  // namespace tarry::trace
