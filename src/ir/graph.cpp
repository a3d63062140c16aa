#include "ir/graph.h"

namespace tarry::ir {

std::vector<Type> Graph::result_types(const Node& node) const {
  std::vector<Type> types;
  types.reserve(node.result_count);
  for (int i = 0; i < node.result_count; ++i) types.push_back(type(node.result + i));
  return types;
}

ValueId Graph::append(Node node, std::span<const Type> results) {
  node.result = static_cast<ValueId>(values.size());
  node.result_count = static_cast<int32_t>(results.size());
  for (const Type& type : results) values.push_back({type, static_cast<int>(nodes.size())});
  return nodes.emplace_back(std::move(node)).result;
}

Strided Graph::region(const Node& node) const {
  const ValueId shaped = node.prim == Prim::View ? node.result : node.operands[1];
  return {type(shaped).shape, Dims(node.attrs.begin() + 1, node.attrs.end()), node.attrs[0]};
}

ValueId Graph::shift(const Node& node) {
  const size_t position = node.prim == Prim::View ? 1 : 2;
  return node.operands.size() > position ? node.operands[position] : kNoValue;
}

bool Graph::is_alias(const Node& node) const {
  if (node.prim == Prim::Bitcast) return true;
  return node.prim == Prim::View && shift(node) == kNoValue &&
         type(node.result).numel() == type(node.operands[0]).numel() &&
         region(node).is_contiguous();
}

ValueId Graph::strip_aliases(ValueId value) const {
  while (is_alias(producer(value))) value = producer(value).operands[0];
  return value;
}

ValueId Graph::strip_views(ValueId value) const {
  while (producer(value).prim == Prim::View || producer(value).prim == Prim::Bitcast)
    value = producer(value).operands[0];
  return value;
}

bool Graph::updates_small_part(const Node& node, int index) const {
  // Saving a scattered element takes as long as copying this many that are adjacent.
  constexpr int64_t kCostOfScattering = 32;
  const Type& whole = type(node.result + index);
  if (node.prim == Prim::HostCall) {
    const std::optional<Strided> part = node.callee->bytes_of(tied_operand(node, index), 0);
    return part && kCostOfScattering * product(part->shape) <= whole.bytes();
  }
  // Operand 1 is a Write's update, and a scatter's index for each update.
  return kCostOfScattering * type(node.operands[1]).numel() <= whole.numel();
}

int Graph::tied_operand(const Node& node, int index) {
  if (node.prim == Prim::Write || node.prim == Prim::Scatter || node.prim == Prim::ScatterInto)
    return 0;
  const bool mutated = node.prim == Prim::HostCall && index + 1 < std::ssize(node.attrs);
  return mutated ? static_cast<int>(node.attrs[index + 1]) : -1;
}

}  // namespace tarry::ir
