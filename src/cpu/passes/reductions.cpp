#include "cpu/passes/passes.h"

#include <algorithm>

#include "cpu/passes/rewrite.h"
#include "ir/choices.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::Expr;

// With fewer results than this, threads would be idle.
constexpr int64_t kFewResults = 4;
// In elements of the operand. A shorter reduction is not worth a second kernel.
constexpr int64_t kLongReduction = int64_t{1} << 17;
// Where sizes vary, a split compiles new kernels in mid-run, which only a longer one soon repays.
constexpr int64_t kVeryLongReduction = int64_t{1} << 22;
constexpr int64_t kLargerThanCaches = int64_t{1} << 21;
// A split has this many parts whatever the number of threads, so that its result is always the
// same.
constexpr int64_t kParts = 32;
// A row of results from one vector to this long gives threads too little to divide.
constexpr int64_t kMinRow = 16;
constexpr int64_t kShortRow = 256;
// Such a row is first computed for at least this many groups of the operand, each with at least
// kMinTerms terms in every sum.
constexpr int64_t kMinPartialRows = 8;
constexpr int64_t kMinTerms = 16;

bool is_tiny(const ir::Graph& graph, const ir::Node& node) {
  const int64_t results = graph.type(node.result).numel();
  return graph.sizes != ir::Sizes::VaryingAndTiny && results > 1 &&
         ir::choose_if(graph.type(node.operands[0]).numel() <= ir::kTinyExtent * results);
}

// Such an array was written by threads that divided its rows. If they now divided its columns, each
// would read from the others' caches, so it is split by rows even if it has many results.
bool is_down_tall_array(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  return graph.sizes == ir::Sizes::Fixed && operand.numel() >= kLargerThanCaches &&
         node.attrs == Dims{0} && operand.shape[0] >= kParts * kParts;
}

// The outermost reduced dimension that is long enough to split, or -1 if none should be.
int64_t dim_to_split(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  // The parts and the remainder of one size are not those of another.
  if (ir::Choices::active != nullptr) return -1;
  if (is_down_tall_array(graph, node)) return 0;
  const int64_t least = graph.sizes == ir::Sizes::Fixed ? kLongReduction : kVeryLongReduction;
  if (graph.type(node.result).numel() >= kFewResults || operand.numel() < least) return -1;
  const auto dim =
      std::ranges::find_if(node.attrs, [&](int64_t d) { return operand.shape[d] >= kParts; });
  return dim == node.attrs.end() ? -1 : *dim;
}

// A reduction to one short row, as of a channels-last image to its channels, first reduces only its
// inner dimensions. Returns how many outer ones are left for the second reduction, or 0.
int64_t outer_dims(const ir::Graph& graph, const ir::Node& node) {
  const ir::Type& operand = graph.type(node.operands[0]);
  const ir::Type& result = graph.type(node.result);
  if (graph.sizes != ir::Sizes::Fixed || operand.numel() < kLongReduction ||
      result.shape.back() < kMinRow || result.numel() > kShortRow) {
    return 0;
  }
  int64_t count = 0;
  int64_t rows = result.numel() / result.shape.back();
  while (count < std::ssize(node.attrs) && rows < kMinPartialRows)
    rows *= operand.shape[node.attrs[count++]];
  return operand.numel() >= rows * result.shape.back() * kMinTerms ? count : 0;
}

Expr unroll(ir::Prim prim, Expr x, const Dims& dims) {
  for (int64_t dim : dims) {
    Expr total = x.narrow(dim, 0, 1);
    // A sum starts from +0, which matters if every term is -0.
    if (prim == ir::Prim::ReduceSum) total = total + 0;
    for (int64_t i = 1; i < x.size(dim); ++i) {
      total = ir::apply(ir::combiner(prim), {total, x.narrow(dim, i, 1)});
    }
    x = total;
  }
  return x;
}

// Reduces kParts equal parts of `dim`, then those results, and then what is left over of `dim`.
Expr split_in_parts(ir::Prim prim, const Expr& x, const Dims& dims, int64_t dim,
                    const Dims& shape) {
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
  const auto chosen_outer_dims = [&](const ir::Node& node) {
    return std::min(ir::choose(outer_dims(graph, node)), std::ssize(node.attrs));
  };
  const auto applies = [&](const ir::Node& node) {
    return node.family() == ir::Family::Reduction &&
           (is_tiny(graph, node) || dim_to_split(graph, node) >= 0 || chosen_outer_dims(node) > 0);
  };
  return rewrite(graph, applies, [&](const ir::Node& node, const std::vector<Expr>& x) {
    if (is_tiny(graph, node)) return std::vector{unroll(node.prim, x[0], node.attrs)};
    if (const int64_t count = chosen_outer_dims(node); count > 0) {
      const auto split = node.attrs.begin() + count;
      const Expr inner = reduce(node.prim, x[0], {split, node.attrs.end()});
      return std::vector{reduce(node.prim, inner, {node.attrs.begin(), split})};
    }
    const Dims& shape = graph.type(node.result).shape;
    return std::vector{
        split_in_parts(node.prim, x[0], node.attrs, dim_to_split(graph, node), shape)};
  });
}

}  // namespace tarry::cpu
