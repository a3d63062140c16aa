#include "cpu/passes/reductions.h"

#include <algorithm>

#include "cpu/passes/rewrite.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Expr;

constexpr int64_t kFewResults = 4;
constexpr int64_t kLongReduction = int64_t{1} << 17;
// Where sizes vary, sharing takes new kernels, which only one this long soon pays for.
constexpr int64_t kVeryLongReduction = int64_t{1} << 22;
constexpr int64_t kUncached = int64_t{1} << 21;
constexpr int64_t kParts = 32;
constexpr int64_t kShortRow = 256;

bool is_tiny(const ir::Graph& graph, const ir::Node& node) {
  const int64_t results = graph.type(node.result).numel();
  return graph.sizes != ir::Sizes::VaryingAndTiny && results > 1 &&
         graph.type(node.operands[0]).numel() <= ir::kTinyExtent * results;
}

// Threads that shared the columns of such an array would each read the rows that the others wrote.
bool is_down_tall_array(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  return graph.sizes == ir::Sizes::Fixed && operand.numel() >= kUncached && node.attrs == Dims{0} &&
         operand.shape[0] >= kParts * kParts;
}

// The outermost reduced dimension that is long enough to share out, or -1.
int64_t dim_to_share(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  if (is_down_tall_array(graph, node)) return 0;
  const int64_t least = graph.sizes == ir::Sizes::Fixed ? kLongReduction : kVeryLongReduction;
  if (graph.type(node.result).numel() >= kFewResults || operand.numel() < least) return -1;
  const auto dim =
      std::ranges::find_if(node.attrs, [&](int64_t d) { return operand.shape[d] >= kParts; });
  return dim == node.attrs.end() ? -1 : *dim;
}

// A short row of results that sums many others, as over an image with its channels last, is first
// summed over its inner dimensions alone. Gives how many of the outer ones wait for the second sum.
int64_t outer_dims(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  const ir::Type& result = graph.type(node.result);
  if (graph.sizes != ir::Sizes::Fixed || operand.numel() < kLongReduction ||
      result.shape.back() < kParts / 2 || result.numel() > kShortRow) {
    return 0;
  }
  int64_t count = 0;
  int64_t rows = result.numel() / result.shape.back();
  while (count < std::ssize(node.attrs) && rows < kParts / 4)
    rows *= operand.shape[node.attrs[count++]];
  return operand.numel() >= rows * result.shape.back() * kParts / 2 ? count : 0;
}

Expr unroll(ir::Prim prim, Expr x, const Dims& dims) {
  for (int64_t dim : dims) {
    Expr total = x.narrow(dim, 0, 1);
    if (prim == ir::Prim::ReduceSum) total = total + 0;
    for (int64_t i = 1; i < x.size(dim); ++i) {
      total = ir::apply(ir::combiner(prim), {total, x.narrow(dim, i, 1)});
    }
    x = total;
  }
  return x;
}

Expr share(ir::Prim prim, const Expr& x, const Dims& dims, int64_t dim, const Dims& shape) {
  const int64_t part = x.size(dim) / kParts;
  const int64_t rest = x.size(dim) % kParts;
  Dims parted = x.shape();
  parted[dim] = part;
  parted.insert(parted.begin() + dim, kParts);
  Dims within = dims;
  for (int64_t& d : within) d += d >= dim ? 1 : 0;
  const Expr partial = reduce(prim, x.narrow(dim, 0, kParts * part).reshape(parted), within);
  Expr total = reduce(prim, partial, {dim}).reshape(shape);
  if (rest == 0) return total;
  return ir::apply(ir::combiner(prim),
                   {total, reduce(prim, x.narrow(dim, kParts * part, rest), dims)});
}

}  // namespace

ir::Graph reshape_reductions(ir::Graph graph) {
  const auto applies = [&](const ir::Node& node) {
    return node.family() == ir::Family::Reduction &&
           (is_tiny(graph, node) || dim_to_share(graph, node) >= 0 || outer_dims(graph, node) > 0);
  };
  return rewrite(graph, applies, [&](const ir::Node& node, const std::vector<Expr>& x) {
    if (is_tiny(graph, node)) return std::vector{unroll(node.prim, x[0], node.attrs)};
    if (const int64_t count = outer_dims(graph, node); count > 0) {
      const auto split = node.attrs.begin() + count;
      const Expr inner = reduce(node.prim, x[0], {split, node.attrs.end()});
      return std::vector{reduce(node.prim, inner, {node.attrs.begin(), split})};
    }
    const Dims& shape = graph.type(node.result).shape;
    return std::vector{share(node.prim, x[0], node.attrs, dim_to_share(graph, node), shape)};
  });
}

}  // namespace tarry::cpu
