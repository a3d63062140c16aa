// The rules of the IR, in one place.
#include <algorithm>

#include "ir/collective.h"
#include "ir/passes.h"
#include "ir/text.h"

namespace tarry::ir {
namespace {

bool in_domain(DType dtype, Domain domain) {
  if (dtype == DType::Token) return false;
  switch (domain) {
    case Domain::Any: return true;
    case Domain::Math: return !is_half(dtype);
    case Domain::Number: return !is_half(dtype) && dtype != DType::Bool;
    case Domain::Float: return !is_half(dtype) && is_float(dtype);
    case Domain::Bits: return !is_float(dtype);
  }
  return false;
}

class NodeVerifier {
 public:
  NodeVerifier(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  void run(ValueId& token) const {
    const PrimInfo& prim = info(node_.prim);
    const auto count = std::ssize(node_.operands);
    expect(count >= prim.min_operands && count <= prim.max_operands, "wrong operand count");
    for (ValueId value : node_.operands) {
      expect(value >= 0 && value < node_.result, "an operand is used before it is defined");
    }
    tokens(token);
    if (prim.family == Family::Pointwise) pointwise();
    if (prim.family == Family::Reduction) reduction();
    if (is_collective(node_.prim)) collective();
    switch (node_.prim) {
      case Prim::View: return region(result());
      case Prim::Write:
        expect(result() == operand(0), "a write keeps its operand's type");
        region(operand(1));
        return expect(graph_.region(node_).is_injective(), "it writes an element twice");
      case Prim::Bitcast: return expect(result().bytes() == operand(0).bytes(), "sizes differ");
      case Prim::Gather: return indexed(operand(0), result());
      case Prim::Scatter:
        expect(result() == operand(0), "a scatter keeps its operand's type");
        return indexed(operand(0), operand(2));
      case Prim::Matmul: return matmul();
      case Prim::GroupedMatmul: return grouped_matmul();
      case Prim::Check: return expect(operand(1) == Type{DType::Bool, {}}, "needs one pred");
      case Prim::Shard:
        return expect(result() == Sharding::with_id(node_.attrs.at(0))->type, "types differ");
      case Prim::Loop:
      case Prim::HostCall: return expect(node_.callee != nullptr, "nothing to call");
      default: return;
    }
  }

 private:
  const Type& result() const { return graph_.type(node_.result); }
  const Type& operand(size_t i) const { return graph_.type(node_.operands[i]); }

  void expect(bool holds, std::string_view rule) const {
    if (!holds) throw InternalError(concat("in `", to_string(graph_, node_), "`: ", rule));
  }

  void tokens(ValueId& token) const {
    bool takes = false;
    for (ValueId value : node_.operands) {
      if (graph_.type(value).dtype != DType::Token) continue;
      expect(node_.can_fail() && value == token, "tokens must form one chain");
      takes = true;
    }
    const ValueId last = node_.result + node_.result_count - 1;
    const bool gives = node_.result_count > 0 && graph_.type(last).dtype == DType::Token;
    expect(gives == (takes || node_.prim == Prim::Token), "an effect takes and gives a token");
    if (gives) token = last;
  }

  void pointwise() const {
    const size_t first = node_.prim == Prim::Select ? 1 : 0;
    const DType dtype = operand(first).dtype;
    expect(first == 0 || operand(0).dtype == DType::Bool, "the condition is not a pred");
    expect(in_domain(dtype, info(node_.prim).domain), "not defined for this dtype");
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      expect(i < first || operand(i).dtype == dtype, "operand dtypes differ");
      expect(operand(i).rank() == 0 || operand(i).shape == result().shape, "shapes differ");
    }
    const DType wanted = is_comparison(node_.prim) ? DType::Bool : dtype;
    expect(node_.prim == Prim::Convert || result().dtype == wanted, "wrong result dtype");
  }

  void reduction() const {
    Type wanted = operand(0);
    expect(in_domain(wanted.dtype, info(node_.prim).domain), "not defined for this dtype");
    expect(wanted.numel() > 0, "nothing to reduce");
    for (int64_t dim : node_.attrs) {
      expect(dim >= 0 && dim < wanted.rank(), "no such dimension");
      wanted.shape[dim] = 1;
    }
    expect(result() == wanted, "wrong result type");
  }

  void collective() const {
    const auto* const group = dynamic_cast<const Group*>(node_.callee.get());
    expect(group != nullptr && operand(0).rank() == 1, "needs a group and a vector");
    const int64_t gathered = node_.prim == Prim::AllGather ? group->size() : 1;
    const int64_t scattered = node_.prim == Prim::ReduceScatter ? group->size() : 1;
    expect(result().dtype == operand(0).dtype &&
               result().numel() * scattered == operand(0).numel() * gathered,
           "wrong result type");
  }

  void region(const Type& viewed) const {
    expect(std::ssize(node_.attrs) == viewed.rank() + 1, "needs an offset and a stride per dim");
    expect(std::ranges::min(node_.attrs) >= 0, "a negative offset or stride");
    expect(viewed.dtype == operand(0).dtype, "dtypes differ");
    const Strided region = graph_.region(node_);
    expect(region.offset + region.span() <= operand(0).numel(), "out of bounds");
    const ValueId shift = Graph::shift(node_);
    expect(shift == kNoValue || graph_.type(shift) == Type{DType::I64, {}},
           "a shift must be one s64");
  }

  void indexed(const Type& table, const Type& picked) const {
    expect(operand(1) == Type{DType::I64, picked.shape}, "needs one s64 index per element");
    const int64_t dim = node_.attrs.at(0);
    expect(dim >= 0 && dim < picked.rank() && table.rank() == picked.rank(), "no such dimension");
    Type wanted = picked;
    wanted.shape[dim] = table.shape[dim];
    expect(table == wanted && table.numel() > 0, "only the indexed dimension may differ");
  }

  void matmul() const {
    const Type& a = operand(0);
    const int rank = a.rank();
    expect(rank == 2 || rank == 3, "needs matrices or batches of them");
    expect(result().rank() == rank, "ranks differ");
    Type b = a;
    b.shape[rank - 2] = a.shape.back();
    b.shape.back() = result().shape.back();
    Type wanted = a;
    wanted.shape.back() = b.shape.back();
    const auto is_like = [&](const Type& x, const Type& like) {
      return x == like || (is_half(a.dtype) && x == Type{DType::F32, like.shape});
    };
    expect(is_like(operand(1), b) && is_like(result(), wanted), "types do not match");
    expect(node_.operands.size() == 2 || operand(2) == wanted, "the bias has the wrong type");
  }

  void grouped_matmul() const {
    const Type& a = operand(0);
    const int64_t groups = operand(2).numel();
    expect(a.rank() == 2 && operand(2) == Type{DType::I32, {groups}}, "needs a matrix and ends");
    const int64_t n = result().shape.back();
    const bool divides_rows = operand(1).rank() == 3;
    const Dims b = divides_rows ? Dims{groups, a.shape[1], n} : Dims{a.shape[1], n};
    const Dims wanted = divides_rows ? Dims{a.shape[0], n} : Dims{groups, a.shape[0], n};
    expect(operand(1) == Type{a.dtype, b} && result() == Type{a.dtype, wanted},
           "types do not match");
  }

  const Graph& graph_;
  const Node& node_;
};

}  // namespace

void verify(const Graph& graph) {
  ValueId token = kNoValue;
  for (const Node& node : graph.nodes) NodeVerifier(graph, node).run(token);
  ensure(graph.token == token, "the last effect is not the graph's token");
  for (ValueId output : graph.outputs) {
    ensure(output >= 0 && output < std::ssize(graph.values), "an output is not defined");
  }
}

}  // namespace tarry::ir
