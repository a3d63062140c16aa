// A region is one call of a function under `tarry.compile`. It follows the call's ops through the
// trie of those that the function recorded before, to count its graphs and enforce their limit.
#pragma once

#include <memory>
#include <memory_resource>
#include <string>
#include <unordered_map>

#include "trace/graph_trie.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

// Guarded by the tracer's lock, like the trie.
class Region {
 public:
  Region(std::shared_ptr<GraphTrie> trie, std::string name, bool full_graph)
      : name(std::move(name)), full_graph(full_graph), trie_(std::move(trie)), walk_(*trie_) {}

  // Recording an op has two phases, because regions nest and any of them may refuse it. `admit`
  // raises if the op would start one graph too many. Once all have admitted it, each `advance`s.
  void admit(const OpCall& call, Frontend& frontend);
  void advance(const OpCall& call, Frontend& frontend);

  // Likewise for the end of the call, after which its ops join the trie.
  void admit_end(Frontend& frontend);
  void commit() {
    if (!refused_) walk_.commit();
  }

  const std::string name;
  const bool full_graph;
  // If not, it only watches, and pending work crosses its edges.
  bool flushes = true;
  bool will_repeat = false;  // as in a Trigger

 private:
  void refuse(const TracedOp* got, Frontend& frontend);

  std::shared_ptr<GraphTrie> trie_;
  GraphTrie::Walk walk_;
  // Numbers storages by their first use in the call. The tape's slots start again at each flush.
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<uint64_t, uint64_t> numbers_{&memory_};
  uint64_t wiring_ = 0;  // of the op that was last admitted
  bool known_ = false;   // whether that op continues a known sequence
  bool refused_ = false;
  SignatureRef last_;
};

// This thread's regions, the outermost first.
std::vector<std::shared_ptr<Region>>& open_regions();
// The region of this thread that forbids reads, if any.
const Region* full_graph_region();

// While one lives, this thread is in no region.
class OutsideRegions {
 public:
  OutsideRegions() { regions_.swap(open_regions()); }
  OutsideRegions(const OutsideRegions&) = delete;
  OutsideRegions& operator=(const OutsideRegions&) = delete;
  ~OutsideRegions() { regions_.swap(open_regions()); }

 private:
  std::vector<std::shared_ptr<Region>> regions_;
};

}  // namespace tarry::trace
