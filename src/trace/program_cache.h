// Compiled programs, by the tape that they came from.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/lru.h"
#include "trace/debug/recompiles.h"

namespace tarry::trace {

// All of a tape that a program depends on. Offsets and scalars are not in it; aliasing is.
struct GraphKey {
  explicit GraphKey(const Tape& tape, int backend = 0);

  std::vector<int64_t> words;
  uint64_t hash = 0;       // the same in every process
  uint64_t structure = 0;  // a hash of the ops and their wiring alone, without shapes

  bool operator==(const GraphKey& other) const {
    return hash == other.hash && words == other.words;
  }
  struct Hash {
    size_t operator()(const GraphKey& key) const { return key.hash; }
  };
};

// A program for one set of live results.
struct Variant {
  std::vector<bool> computes;  // by slot; the outputs are in this order
  std::shared_ptr<const runtime::Executable> executable;
};

using VariantRef = std::shared_ptr<const Variant>;

struct CachedGraph {
  static constexpr size_t kMaxVariants = 8;

  // The variant that computes at least the `wanted` slots and least besides, or null.
  VariantRef covering(const std::vector<bool>& wanted) const;
  VariantRef add(Variant variant);

  std::shared_ptr<const Outline> outline;  // which also keeps its signatures interned
  std::vector<VariantRef> variants;
};

class ProgramCache {
 public:
  // Each graph counts as its ops, and as no fewer than kMaxOps / kMaxGraphs.
  static constexpr size_t kMaxOps = size_t{1} << 19;
  static constexpr size_t kMaxGraphs = 2048;

  CachedGraph* find(const GraphKey& key) { return graphs_.find(key); }
  CachedGraph& insert(const GraphKey& key, std::shared_ptr<const Outline> outline);
  // Whether a graph of this structure was met before. From now on it was.
  bool repeats(uint64_t structure);

  size_t size() const { return graphs_.size(); }
  void clear();

 private:
  runtime::Lru<GraphKey, CachedGraph, GraphKey::Hash> graphs_{kMaxOps};
  runtime::Lru<uint64_t, bool> structures_{4 * kMaxGraphs};
};

}  // namespace tarry::trace
