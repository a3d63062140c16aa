#include "trace/graph_trie.h"

#include <iterator>

#include "ir/hash.h"

namespace tarry::trace {

// Catches up with what other calls have committed since this one last moved.
void GraphTrie::Walk::settle() {
  while (matched_ > node_->run.size()) {
    matched_ -= node_->run.size();
    node_ = node_->children[0];
  }
  auto op = departed_.begin();
  for (; op != departed_.end(); ++op, ++matched_) {
    if (matched_ < node_->run.size()) {
      if (!node_->run[matched_].is(*op->signature, op->wiring)) break;
    } else {
      Node* child = child_for(*op->signature, op->wiring);
      if (child == nullptr) break;
      node_ = child;
      matched_ = 0;
    }
  }
  departed_.erase(departed_.begin(), op);
}

GraphTrie::Node* GraphTrie::Walk::child_for(const Signature& signature, uint64_t wiring) const {
  for (Node* child : node_->children) {
    if (child->run[0].is(signature, wiring)) return child;
  }
  return nullptr;
}

bool GraphTrie::Walk::knows(const Signature& signature, uint64_t wiring) {
  settle();
  if (!departed_.empty()) return false;
  if (matched_ < node_->run.size()) return node_->run[matched_].is(signature, wiring);
  return child_for(signature, wiring) != nullptr;
}

bool GraphTrie::Walk::knows_end() {
  settle();
  const bool at_end = departed_.empty() && matched_ == node_->run.size() && node_->is_end;
  return at_end || trie_->only_counted_.contains(hash_);
}

void GraphTrie::Walk::follow(const Signature& signature, uint64_t wiring) {
  hash_ = mix(mix(hash_, signature.fingerprint), wiring);
  if (matched_ == node_->run.size()) {
    node_ = child_for(signature, wiring);
    matched_ = 0;
  }
  ++matched_;
}

void GraphTrie::Walk::depart(TracedOp op) {
  hash_ = mix(mix(hash_, op.signature->fingerprint), op.wiring);
  departed_.push_back(std::move(op));
}

std::vector<const TracedOp*> GraphTrie::Walk::expected() {
  settle();
  if (matched_ < node_->run.size()) return {&node_->run[matched_]};
  std::vector<const TracedOp*> ops;
  for (const Node* child : node_->children) ops.push_back(child->run.data());
  if (node_->is_end) ops.push_back(nullptr);
  return ops;
}

void GraphTrie::Walk::commit() {
  if (knows_end()) return;
  if (!trie_->limit && trie_->stored_ops_ + departed_.size() > kMaxOps) {
    trie_->only_counted_.insert(hash_);
    return;
  }
  if (matched_ < node_->run.size()) {
    Node* rest = trie_->add_node();
    const auto cut = node_->run.begin() + static_cast<ptrdiff_t>(matched_);
    *rest = {{std::make_move_iterator(cut), std::make_move_iterator(node_->run.end())},
             std::move(node_->children),
             node_->is_end};
    node_->run.erase(cut, node_->run.end());
    node_->children = {rest};
    node_->is_end = false;
  }
  if (!departed_.empty()) {
    trie_->stored_ops_ += departed_.size();
    node_ = node_->children.emplace_back(trie_->add_node());
    node_->run.swap(departed_);
    matched_ = node_->run.size();
  }
  node_->is_end = true;
  ++trie_->stored_graphs_;
}

}  // namespace tarry::trace
