#include "ir/collective.h"

#include "ir/text.h"

namespace tarry::ir {
namespace {

bool reduces(Prim prim) { return prim == Prim::AllReduce || prim == Prim::ReduceScatter; }

}  // namespace

Group::Group(Dims ranks, int world_size)
    : ranks(std::move(ranks)),
      world_size(world_size),
      name_(concat("ranks ", join(this->ranks, ", "))) {}

Expr collective(Prim prim, const GroupRef& group, const Expr& x, Prim combiner) {
  if (group->size() == 1) return x;
  // NCCL reduces neither of these types.
  if (reduces(prim) && x.dtype() == DType::Bool) {
    const bool is_or = combiner == Prim::Add || combiner == Prim::Max;
    return collective(prim, group, x.to(DType::U8), is_or ? Prim::Max : Prim::Min).to(DType::Bool);
  }
  if (reduces(prim) && x.dtype() == DType::I16)
    return collective(prim, group, x.to(DType::I32), combiner).to(DType::I16);

  Type result = x.type();
  if (prim == Prim::AllGather) result.shape[0] *= group->size();
  if (prim == Prim::ReduceScatter) result.shape[0] /= group->size();
  Builder& builder = x.builder();
  const Dims attrs = reduces(prim) ? Dims{static_cast<int64_t>(combiner)} : Dims{};
  const std::array results{result, Type{DType::Token, {}}};
  return {builder, builder.add({prim, {x.id(), builder.token()}, attrs, group}, results)};
}

// A sum of integers to which the others add zeros. XLA's own broadcast does not run on the CPU.
Expr broadcast(const GroupRef& group, const Expr& x, bool is_root) {
  if (x.dtype() == DType::Bool) return broadcast(group, x.to(DType::U8), is_root).to(DType::Bool);
  Builder& builder = x.builder();
  const Type bytes{DType::U8, {x.type().bytes()}};
  const Expr own(builder, builder.add(Prim::Bitcast, {x.id()}, bytes));
  const Expr sum =
      collective(Prim::AllReduce, group, is_root ? own : own.constant(0).expand(bytes.shape));
  return {builder, builder.add(Prim::Bitcast, {sum.id()}, x.type())};
}

std::string describe_collective(const Graph& graph, const Node& node) {
  std::string text = concat("c10d::", info(node.prim).name);
  if (reduces(node.prim)) append(text, " (", info(static_cast<Prim>(node.attrs[0])).name, ')');
  return concat(text, " of ", to_string(graph.type(node.operands[0])));
}

}  // namespace tarry::ir
