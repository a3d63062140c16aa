#include "cpu/passes/passes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_set>

#include "cpu/passes/rewrite.h"
#include "ir/choices.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Combine;
using ir::DType;
using ir::Expr;
using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// A term with a larger share of the sum's elements is as quick to add whole.
constexpr int64_t kSparseTermDivisor = 4;
// Shorter rows are quicker to gather with vectors across them.
constexpr int64_t kLeastGatheredRow = 4;

bool adds(const Node& scatter) { return scatter.attrs[1] == static_cast<int64_t>(Combine::Add); }

bool is_zeros(const Graph& graph, ValueId x) {
  const Node* node = &graph.producer(graph.strip_views(x));
  if (node->prim == Prim::Convert) node = &graph.producer(node->operands[0]);
  return node->prim == Prim::Constant && node->attrs[0] == 0;
}

// The Write or Scatter that puts a few elements of `x` among zeros, or null.
const Node* sparse_term(const Graph& graph, ValueId x) {
  const Node& node = graph.producer(graph.strip_aliases(x));
  const ir::Type& type = graph.type(node.result);
  const bool is_update = node.prim == Prim::Write ||
                         (node.prim == Prim::Scatter && adds(node) && !is_half(type.dtype));
  return is_update && type.dtype == graph.type(x).dtype && is_zeros(graph, node.operands[0]) &&
                 ir::choose(kSparseTermDivisor * graph.type(node.operands[1]).numel() <=
                            type.numel())
             ? &node
             : nullptr;
}

struct SparseSum {
  ValueId rest;
  ValueId term;
};

// Of a node with these operands. A sum of 16-bit floats is widened and then rounded.
std::optional<SparseSum> as_sparse_sum(const Graph& graph, Prim prim, const ir::Type& type,
                                       ir::ValueIds operands) {
  if (prim == Prim::Convert && is_half(type.dtype)) {
    const Node& wide = graph.producer(operands[0]);
    if (wide.prim != Prim::Add) return {};
    operands = wide.operands;
    for (ValueId& x : operands) {
      if (graph.producer(x).prim != Prim::Convert) return {};
      x = graph.producer(x).operands[0];
    }
  } else if (prim != Prim::Add || !is_float(type.dtype)) {
    return {};
  }
  if (graph.type(operands[0]) != type || graph.type(operands[1]) != type) return {};
  for (const size_t i : {1, 0}) {
    if (sparse_term(graph, operands[i]) != nullptr) return SparseSum{operands[1 - i], operands[i]};
  }
  return {};
}

// Whether it is a view that has each of its operand's elements once.
bool rearranges(const Graph& graph, const Node& node) {
  return node.prim == Prim::View && Graph::shift(node) == ir::kNoValue &&
         graph.type(node.result).numel() == graph.type(node.operands[0]).numel() &&
         graph.region(node).is_dense();
}

// The Scatters, last first, that make `x` from one view of some array, with only rearrangements
// between them. `base` becomes that array.
std::vector<ValueId> scatters_behind(const Graph& graph, ValueId x, ValueId& base) {
  std::vector<ValueId> scatters;
  for (;;) {
    const Node& node = graph.producer(x);
    if (node.prim == Prim::Scatter) {
      scatters.push_back(x);
    } else if (!rearranges(graph, node)) {
      const bool is_part = node.prim == Prim::View;
      base = graph.strip_aliases(is_part ? node.operands[0] : x);
      return !is_part || graph.region(node).is_injective() ? scatters : std::vector<ValueId>();
    }
    x = node.operands[0];
  }
}

// The Scatters on views that are written back, and the Writes that do so.
std::vector<bool> find_updates_of_views(const Graph& graph) {
  std::vector<bool> found(graph.values.size());
  for (const Node& node : graph.nodes) {
    const bool writes = node.prim == Prim::Write;
    // A view that has all of its base is written back by rearranging it.
    if (!writes && (!rearranges(graph, node) || graph.is_alias(node))) continue;
    ValueId base = ir::kNoValue;
    const std::vector<ValueId> scatters =
        scatters_behind(graph, node.operands[writes ? 1 : 0], base);
    if (scatters.empty() ||
        (writes ? base != graph.strip_aliases(node.operands[0])
                : graph.type(base).numel() != graph.type(node.result).numel())) {
      continue;
    }
    for (ValueId scatter : scatters) found[scatter] = true;
    if (writes) found[node.result] = true;
  }
  return found;
}

// Updates that are rows of a table, each times one number.
struct GatheredRows {
  ValueId table;
  ValueId picks;
  ValueId scale = ir::kNoValue;
  ValueId alpha = ir::kNoValue;  // only with a scale
};

std::optional<GatheredRows> gathered_rows(const Graph& graph, int64_t dim, ValueId index,
                                          ValueId update) {
  const ir::Type& type = graph.type(update);
  const auto is_one_for_a_row = [&](ValueId x) {
    return graph.type(x).rank() == 0 || strides_of(graph, x).back() == 0;
  };
  if ((type.dtype != DType::F32 && type.dtype != DType::F64) || dim + 1 == type.rank() ||
      type.shape.back() < kLeastGatheredRow || !is_one_for_a_row(index)) {
    return {};
  }
  std::vector<ValueId> factors;  // the last comes first
  while (graph.producer(update).prim == Prim::Mul && factors.size() < 2) {
    const ir::ValueIds& both = graph.producer(update).operands;
    const size_t factor = is_one_for_a_row(both[1]) ? 1 : 0;
    if (!is_one_for_a_row(both[factor])) return {};
    factors.push_back(both[factor]);
    update = both[1 - factor];
  }
  if (graph.type(update) != type || (factors.size() == 2 && graph.type(factors[0]).rank() > 0))
    return {};
  const Node& gather = graph.producer(update);
  if (gather.prim != Prim::Gather || gather.attrs[0] != dim ||
      !is_one_for_a_row(gather.operands[1]) || strides_of(graph, gather.operands[0]).back() != 1) {
    return {};
  }
  return GatheredRows{gather.operands[0], gather.operands[1],
                      factors.empty() ? ir::kNoValue : factors.back(),
                      factors.size() == 2 ? factors[0] : ir::kNoValue};
}

Expr scatter_into(const Node& scatter, std::vector<Expr> x, bool is_of_a_view, bool gathers) {
  ir::Builder& builder = x[0].builder();
  const ir::Dims shape = x[0].shape();
  ir::ScatterAttrs attrs{.dim = scatter.attrs[0],
                         .combine = static_cast<Combine>(scatter.attrs[1]),
                         .target = {shape, ir::row_major_strides(shape)}};
  ValueId shift = ir::kNoValue;
  if (const Node view = builder.graph().producer(x[0].id());
      is_of_a_view && view.prim == Prim::View) {
    attrs.target = builder.graph().region(view);
    shift = Graph::shift(view);
    x[0] = {builder, view.operands[0]};
  }
  const auto rows = gathers && attrs.target.strides.back() == 1
                        ? gathered_rows(builder.graph(), attrs.dim, x[1].id(), x[2].id())
                        : std::nullopt;
  if (rows) {
    x[2] = {builder, rows->table};
    x.emplace_back(builder, rows->picks);
    if (rows->scale != ir::kNoValue) x.push_back(Expr(builder, rows->scale).expand(x[1].shape()));
    if (rows->alpha != ir::kNoValue) x.emplace_back(builder, rows->alpha);
    attrs.picks = true;
    attrs.alpha = rows->alpha != ir::kNoValue;
    attrs.scale = rows->scale != ir::kNoValue;
  }
  attrs.shift = shift != ir::kNoValue;
  if (attrs.shift) x.emplace_back(builder, shift);
  const Expr whole = apply(Prim::ScatterInto, x, {x[0].type()}, attrs.pack())[0];
  return {builder, builder.view(whole.id(), attrs.target, shift)};
}

// Gives nothing unless the update is that very region of the base, as ScatterIntos have left it.
std::vector<Expr> already_written(const Node& write, const std::vector<Expr>& x) {
  ir::Builder& builder = x[0].builder();
  const Graph& graph = builder.graph();
  const Node& view = graph.producer(x[1].id());
  const ValueId shift = x.size() > 2 ? x[2].id() : ir::kNoValue;
  if (view.prim != Prim::View || view.attrs != write.attrs || Graph::shift(view) != shift)
    return {};
  const ValueId updated = view.operands[0];
  ValueId old = graph.strip_aliases(updated);
  const ValueId base = graph.strip_aliases(x[0].id());
  while (old != base && graph.producer(old).prim == Prim::ScatterInto)
    old = graph.strip_aliases(graph.producer(old).operands[0]);
  if (old != base) return {};
  return {Expr(builder, updated).reshape(x[0].shape())};
}

}  // namespace

Graph accumulate_in_place(Graph graph) {
  const auto applies = [&](const Node& node) {
    return node.family() == ir::Family::Pointwise &&
           as_sparse_sum(graph, node.prim, graph.type(node.result), node.operands);
  };
  std::unordered_set<ValueId> sums;
  return rewrite(graph, applies, [&](const Node& node, const std::vector<Expr>& x) {
    ir::Builder& builder = x[0].builder();
    const ir::Type& type = graph.type(node.result);
    ir::ValueIds operands;
    for (const Expr& each : x) operands.push_back(each.id());
    const auto sum = as_sparse_sum(builder.graph(), node.prim, type, operands);
    if (!sum) return std::vector<Expr>();
    const Node term = *sparse_term(builder.graph(), sum->term);
    const ir::Dims shape = builder.type(term.result).shape;
    const Expr rest(builder, sum->rest);
    // Adding the zeros turns -0 into 0, which once is enough for.
    const bool is_a_sum = sums.contains(builder.graph().strip_aliases(sum->rest));
    Expr total = (is_a_sum ? rest : (rest.widen() + 0).to(type.dtype)).reshape(shape);
    if (term.prim == Prim::Scatter) {
      total = scatter(total, term.attrs[0], {builder, term.operands[1]},
                      {builder, term.operands[2]}, Combine::Add);
    } else {
      const ir::Strided region = builder.graph().region(term);
      const Expr old(builder, builder.view(total.id(), region, Graph::shift(term)));
      const Expr part = (old.widen() + Expr(builder, term.operands[1]).widen()).to(type.dtype);
      total = {builder, builder.write(total.id(), part.id(), region, Graph::shift(term))};
    }
    sums.insert(total.id());
    return std::vector{total.reshape(type.shape)};
  });
}

Graph fuse_scatters(Graph graph) {
  if (std::ranges::count(graph.nodes, Prim::Scatter, &Node::prim) == 0) return graph;
  const std::vector<bool> updates_view = find_updates_of_views(graph);
  // Reading these later would make their updates copy them.
  std::vector<bool> is_updated(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (int i = 0; i < node.result_count && Graph::tied_operand(node, i) >= 0; ++i)
      is_updated[graph.strip_views(node.operands[Graph::tied_operand(node, i)])] = true;
  }
  const auto stays = [&](ValueId x) {
    return x == ir::kNoValue || !is_updated[graph.strip_views(x)];
  };
  const auto gathers = [&](const Node& node) {
    if (node.prim != Prim::Scatter || !adds(node)) return false;
    const auto rows = gathered_rows(graph, node.attrs[0], node.operands[1], node.operands[2]);
    return rows && std::ranges::all_of(
                       std::array{node.operands[1], rows->table, rows->picks, rows->scale}, stays);
  };
  const auto is_of_a_view = [&](const Node& node) {
    return node.family() != ir::Family::Effect && updates_view[node.result];
  };
  return rewrite(
      graph, [&](const Node& node) { return is_of_a_view(node) || gathers(node); },
      [&](const Node& node, const std::vector<Expr>& x) {
        if (node.prim == Prim::Write) return already_written(node, x);
        return std::vector{scatter_into(node, x, is_of_a_view(node), gathers(node))};
      });
}

}  // namespace tarry::cpu
