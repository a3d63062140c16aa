// The builder's rewrites. Each keeps every bit of the result, NaN and signed zero included.
#include <algorithm>
#include <bit>

#include "ir/builder.h"

namespace tarry::ir {
namespace {

bool is_constant(const Graph& graph, ValueId value, int wanted) {
  const Node& node = graph.producer(value);
  if (node.prim != Prim::Constant) return false;
  const bool floating = is_float(graph.type(value).dtype);
  return node.attrs[0] == (floating ? std::bit_cast<int64_t>(static_cast<double>(wanted)) : wanted);
}

// Whether every value of `from` is also one of `to`.
bool widens(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (is_float(from) != is_float(to) || to == DType::Bool) return false;
  return size_of(to) > size_of(from);
}

}  // namespace

ValueId Builder::simplify(const Node& node, const Type& result) {
  if (node.operands.empty()) return kNoValue;
  const ValueId x = node.operands[0];
  switch (node.family()) {
    case Family::Pointwise: return simplify_pointwise(node, result);
    case Family::Reduction: {
      // A sum of one term is not that term: it turns -0 into 0.
      if (graph_.type(x) != result) return kNoValue;
      if (node.prim != Prim::ReduceSum) return x;
      return add(Prim::Add, {x, constant(result.dtype, 0)}, result);
    }
    default: break;
  }
  if (node.prim == Prim::View) return simplify_view(node, result);
  if (node.prim == Prim::Bitcast && graph_.type(x).dtype == result.dtype) {
    return reshape(x, result.shape);
  }
  if (node.prim == Prim::Write) {
    const ValueId update = node.operands[1];
    if (graph_.type(update).numel() == 0) return x;
    if (graph_.type(update).numel() < result.numel()) return simplify_partial_write(node);
    // All of x is replaced, so what remains is the update in memory order.
    const Dims order = memory_order(Dims(node.attrs.begin() + 1, node.attrs.end()));
    const Strided stored = transposed(graph_.type(update).shape, order);
    return reshape(view(update, stored), result.shape);
  }
  return kNoValue;
}

// Writing back a view of which only a part has been replaced is a write of that part.
ValueId Builder::simplify_partial_write(const Node& node) {
  const Node& inner = graph_.producer(node.operands[1]);
  if (inner.prim != Prim::Write || Graph::shift(inner) != kNoValue) return kNoValue;
  const Node& old = graph_.producer(inner.operands[0]);
  if (old.prim != Prim::View || old.attrs != node.attrs ||
      Graph::shift(old) != Graph::shift(node) ||
      graph_.strip_aliases(old.operands[0]) != graph_.strip_aliases(node.operands[0])) {
    return kNoValue;
  }
  const Composition both = compose_if_chosen(graph_.region(inner), graph_.region(old));
  if (both.outcome != Composition::Affine || !both.result.is_injective()) return kNoValue;
  return write(node.operands[0], inner.operands[1], both.result, Graph::shift(node));
}

ValueId Builder::simplify_view(const Node& node, const Type& result) {
  const ValueId x = node.operands[0];
  const ValueId shift = Graph::shift(node);
  const Strided outer{result.shape, Dims(node.attrs.begin() + 1, node.attrs.end()), node.attrs[0]};
  if (shift == kNoValue && graph_.type(x) == result && outer.is_contiguous()) return x;

  const Node& source = graph_.producer(x);
  if (source.prim != Prim::View || graph_.type(x).numel() == 0) return kNoValue;
  const ValueId base = source.operands[0];
  // Wherever it points, a view of a repeated element is that element.
  if (graph_.type(base).numel() == 1) return view(base, {outer.shape, Dims(outer.shape.size())});
  if (shift != kNoValue) return graph_.is_alias(source) ? view(base, outer, shift) : kNoValue;
  const Composition both = compose_if_chosen(outer, graph_.region(source));
  if (both.outcome != Composition::Affine) return kNoValue;
  return view(base, both.result, Graph::shift(source));
}

ValueId Builder::simplify_pointwise(const Node& node, const Type& result) {
  const auto repeat = [&](ValueId value) {
    if (graph_.type(value).shape == result.shape) return value;
    return view(value, {result.shape, Dims(result.shape.size())});
  };

  // Operands that repeat one element become that element, and so may the result.
  ValueIds operands = node.operands;
  bool all_scalar = true;
  for (ValueId& operand : operands) {
    const Node& source = graph_.producer(operand);
    if (source.prim == Prim::View && graph_.type(source.operands[0]).rank() == 0) {
      operand = source.operands[0];
    }
    all_scalar &= graph_.type(operand).rank() == 0;
  }
  if (all_scalar && result.rank() > 0) return repeat(add(node.prim, operands, {result.dtype, {}}));
  if (operands != node.operands) return add(node.prim, std::move(operands), result);

  const ValueId a = operands[0];
  const Node& source = graph_.producer(a);
  switch (node.prim) {
    case Prim::Convert:
      if (graph_.type(a).dtype == result.dtype) return a;
      if (source.prim == Prim::Constant && graph_.type(a).dtype == DType::F64 &&
          result.dtype == DType::F32)
        return constant(DType::F32, std::bit_cast<double>(source.attrs[0]));
      if (source.prim == Prim::Convert && graph_.type(source.operands[0]) == result &&
          widens(result.dtype, graph_.type(a).dtype)) {
        return source.operands[0];
      }
      return kNoValue;
    case Prim::Neg:
    case Prim::Not: return source.prim == node.prim ? source.operands[0] : kNoValue;
    case Prim::Mul:
      if (is_constant(graph_, a, 1)) return operands[1];
      [[fallthrough]];
    case Prim::Div: return is_constant(graph_, operands[1], 1) ? a : kNoValue;
    case Prim::Add:
      if (is_float(result.dtype)) return kNoValue;
      [[fallthrough]];
    case Prim::Sub: return is_constant(graph_, operands[1], 0) ? a : kNoValue;
    case Prim::Select:
      if (source.prim == Prim::Constant) return repeat(operands[source.attrs[0] != 0 ? 1 : 2]);
      return operands[1] == operands[2] ? repeat(operands[1]) : kNoValue;
    default: return kNoValue;
  }
}

}  // namespace tarry::ir
