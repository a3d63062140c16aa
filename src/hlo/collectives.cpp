// Collectives, where each process is a replica.
#include <algorithm>

#include "hlo/primitives.h"
#include "ir/collective.h"

namespace tarry::hlo {
namespace {

using ir::Prim;

// XLA wants every replica in a group. A process runs only its own, so the others are made up.
Dims replica_groups(const ir::Group& group) {
  Dims replicas = group.ranks;
  for (int64_t rank = 0; rank < group.world_size; ++rank) {
    if (std::ranges::count(group.ranks, rank) == 0) replicas.push_back(rank);
  }
  return replicas;
}

}  // namespace

Array collective(const ir::Node& node, const Array& x, const Shape& result) {
  static const std::map<Prim, Op> kOps{{Prim::AllReduce, Op::AllReduce},
                                       {Prim::ReduceScatter, Op::ReduceScatter},
                                       {Prim::AllGather, Op::AllGather},
                                       {Prim::AllToAll, Op::AllToAll}};
  const auto& group = static_cast<const ir::Group&>(*node.callee);
  const int body = node.attrs.empty()
                       ? -1
                       : combining(name_of(static_cast<Prim>(node.attrs[0]), x.element()), x);
  // The processes' programs may differ, so XLA must not rewrite it to suit its neighbours here.
  return x.writer()
      .add(kOps.at(node.prim), result, {x.apply(Op::Barrier, x.shape())},
           {replica_groups(group), {group.size()}}, {}, body)
      .apply(Op::Barrier, result);
}

}  // namespace tarry::hlo
