// One call of a compiled function, and the detector that watches its ops.
#pragma once

#include <memory>
#include <memory_resource>
#include <string>
#include <unordered_map>

#include "trace/graph_trie.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

// Belongs to the tracer's lock, like the trie.
class Region {
 public:
  Region(std::shared_ptr<GraphTrie> trie, std::string name, bool full_graph)
      : name(std::move(name)), full_graph(full_graph), trie_(std::move(trie)), walk_(*trie_) {}

  // Raises if the call would start one graph too many. Otherwise `advance` may follow, so that no
  // region moves unless all of a thread's regions agree.
  void admit(const Call& call, Frontend& frontend);
  void advance(const Call& call, Frontend& frontend);

  void admit_end(Frontend& frontend);
  void commit() {
    if (!refused_) walk_.commit();
  }

  const std::string name;
  const bool full_graph;
  // If not, it only watches, and pending work crosses its edges.
  bool flushes = true;

 private:
  void refuse(const TracedOp* got, Frontend& frontend);

  std::shared_ptr<GraphTrie> trie_;
  GraphTrie::Walk walk_;
  // Storages by first use. The tape's numbers would change with other threads' ops.
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<uint64_t, uint64_t> numbers_{&memory_};
  uint64_t wiring_ = 0;  // of the admitted call
  bool known_ = false;   // likewise
  bool refused_ = false;
  SignatureRef last_;
};

}  // namespace tarry::trace
