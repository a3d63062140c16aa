// The op sequences that one function has traced, as a path-compressed trie.
//
// A call walks it one op at a time and changes nothing. Ops past the point where it leaves every
// known path wait in the walk, and join the trie only when the call commits, so a refused or
// failed call needs no undoing. Calls may overlap, by threads or by recursion: a commit that splits
// a node keeps the front part there and makes the rest its first child, where other walks follow.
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
  uint64_t wiring = 0;      // a hash of which tensors it takes
  std::vector<Site> stack;  // when it was first recorded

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

    // For an op that `knows`, and for any other.
    void follow(const Signature& signature, uint64_t wiring);
    void depart(TracedOp op);

    // What the known sequences have where this one left them, or else where it stands. A null
    // means that one ends there.
    std::vector<const TracedOp*> expected();
    const std::vector<TracedOp>& departed() const { return departed_; }

    void commit();

   private:
    void settle();
    Node* child_for(const Signature& signature, uint64_t wiring) const;

    GraphTrie* trie_;
    Node* node_;
    size_t matched_ = 0;  // of the node's run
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
