// The op sequences that one function has traced, as a path-compressed trie.
//
// Each node has a run of ops that no sequence branches within. A call of the function walks the
// trie one op at a time, and does not change it. Once the call departs from every known sequence,
// its walk keeps the further ops, which join the trie only if the call succeeds. So a call that is
// refused or fails needs no undoing.
//
// Calls may overlap, through threads or recursion, so a node can be split under another walk's
// feet. A split keeps the front of the run in the node and moves the rest to its first child, where
// that walk finds its place again.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "trace/tape/frontend.h"
#include "trace/tape/signature.h"

namespace tarry::trace {

struct TracedOp {
  SignatureRef signature;
  uint64_t wiring = 0;      // a hash of which of the call's tensors are its operands
  std::vector<Site> stack;  // the user's frames when it was first recorded

  bool is(const Signature& other, uint64_t other_wiring) const {
    return signature.get() == &other && wiring == other_wiring;
  }
};

class GraphTrie {
  struct Node {
    std::vector<TracedOp> run;
    std::vector<Node*> children;
    bool is_end = false;
  };

 public:
  // With no limit to enforce, sequences past this many stored ops are only counted.
  static constexpr size_t kMaxOps = size_t{1} << 18;

  class Walk {
   public:
    explicit Walk(GraphTrie& trie) : trie_(&trie), node_(trie.nodes_[0].get()) {}

    // Whether the op continues a known sequence.
    bool knows(const Signature& signature, uint64_t wiring);
    bool knows_end();
    // Whether one more sequence would pass the limit.
    bool is_full() const { return trie_->limit && trie_->graphs() >= *trie_->limit; }

    // Moves past an op: `follow` if the trie `knows` it, and otherwise `depart`.
    void follow(const Signature& signature, uint64_t wiring);
    void depart(TracedOp op);

    // The ops that known sequences have next, at the last point that this one shares with them. A
    // null stands for a sequence that ends there.
    std::vector<const TracedOp*> expected();
    const std::vector<TracedOp>& departed() const { return departed_; }

    // Adds the call's sequence to the trie.
    void commit();

   private:
    void settle();
    Node* child_for(const Signature& signature, uint64_t wiring) const;

    GraphTrie* trie_;
    Node* node_;
    size_t matched_ = 0;  // how many ops of the node's run it has passed
    uint64_t hash_ = 0;
    std::vector<TracedOp> departed_;
  };

  GraphTrie() { add_node(); }

  size_t graphs() const { return stored_graphs_ + only_counted_.size(); }
  size_t nodes() const { return nodes_.size(); }

  std::optional<size_t> limit;

 private:
  Node* add_node() { return nodes_.emplace_back(std::make_unique<Node>()).get(); }

  std::vector<std::unique_ptr<Node>> nodes_;  // the root first
  size_t stored_graphs_ = 0;
  size_t stored_ops_ = 0;
  std::unordered_set<uint64_t> only_counted_;
};

}  // namespace tarry::trace
