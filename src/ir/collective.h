// Collectives between processes that each have one device. Operands and results are vectors. Where
// one has a share for each member of the group, the shares follow each other in the group's order.
#pragma once

#include "ir/expr.h"

namespace tarry::ir {

// The callee of a collective: the processes that take part in it.
class Group : public Callee {
 public:
  Group(Dims ranks, int world_size);

  const std::string& name() const override { return name_; }
  int64_t size() const { return std::ssize(ranks); }

  const Dims ranks;
  const int world_size;

 private:
  std::string name_;
};

using GroupRef = std::shared_ptr<const Group>;

// Adds one to the chain of effects, and gives its result. A reduction is by Add, Mul, Max or Min.
Expr collective(Prim prim, const GroupRef& group, const Expr& x, Prim combiner = Prim::Add);
// Every bit of the `x` of one member, which alone `is_root`.
Expr broadcast(const GroupRef& group, const Expr& x, bool is_root);

// What the members must agree on, like `c10d::all_reduce (add) of f32[8]`.
std::string describe_collective(const Graph& graph, const Node& node);

}  // namespace tarry::ir
