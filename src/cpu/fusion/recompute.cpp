#include "cpu/fusion/recompute.h"

#include <algorithm>

#include "ir/choices.h"

namespace tarry::cpu {
namespace {

using ir::Family;
using ir::Prim;
using ir::ValueId;

// In vector instructions. A Free value is computed outside every loop, so it may take more.
constexpr int kCheapCost = 8;
constexpr int kFreeCost = 24;
constexpr int kTooCostly = kFreeCost + 1;
// A Cheap value may read this fraction more than its own size, which leaves room for a broadcast
// bias or a mask.
constexpr int64_t kExtraBytesDivisor = 4;

// What it takes to compute a value from values in memory, with all that lies between inlined.
struct Effort {
  int cost = 0;
  int64_t bytes_read = 0;
};

// Values that are in memory whatever the fuser decides.
std::vector<bool> find_stored(const ir::Graph& graph) {
  std::vector<bool> stored(graph.values.size());
  for (ValueId output : graph.outputs) stored[graph.strip_aliases(output)] = true;
  for (const ir::Node& node : graph.nodes) {
    if (node.family() != Family::Library && node.family() != Family::Effect) continue;
    for (ValueId operand : node.operands) {
      const ir::Node& source = graph.producer(operand);
      stored[source.prim == Prim::View ? source.operands[0] : operand] = true;
    }
  }
  return stored;
}

Effort effort_of_view(const ir::Graph& graph, const ir::Node& view, Effort base) {
  const ir::Type& type = graph.type(view.result);
  const bool broadcasts = type.numel() > graph.type(view.operands[0]).numel();
  // A costly value that is broadcast will be hoisted or stored, so its users do not pay for it.
  const int cost = broadcasts && base.cost > kCheapCost ? 0 : base.cost;
  const int64_t bytes = std::min(base.bytes_read, type.bytes());
  // If sizes vary, the outcome must not depend on them, so what is broadcast counts as tiny.
  const bool sizes_vary = graph.sizes != ir::Sizes::Fixed;
  return {cost, sizes_vary && broadcasts ? std::min<int64_t>(bytes, 1) : bytes};
}

Effort effort_of_computing(const ir::Graph& graph, const ir::Node& node,
                           const std::vector<Effort>& efforts) {
  const ir::Type& type = graph.type(node.result);
  Effort effort{node.family() == Family::Reduction ? kTooCostly : info(node.prim).cost};
  for (auto it = node.operands.begin(); it != node.operands.end(); ++it) {
    const bool is_repeated = std::find(node.operands.begin(), it, *it) != it;
    if (is_repeated) continue;
    const bool is_hoisted = graph.type(*it).rank() == 0 && type.rank() > 0;
    effort.cost += is_hoisted ? 0 : efforts[*it].cost;
    effort.bytes_read += efforts[*it].bytes_read;
  }
  // Likewise, a gather's table counts as large whatever its size.
  if (graph.sizes != ir::Sizes::Fixed && node.prim == Prim::Gather)
    effort.bytes_read = 2 * type.bytes();
  return effort;
}

RecomputeCost classify(const ir::Type& type, Effort effort) {
  if (type.rank() == 0 && effort.bytes_read == 0 && effort.cost <= kFreeCost)
    return RecomputeCost::Free;
  const bool reads_little = effort.bytes_read <= type.bytes() + type.bytes() / kExtraBytesDivisor;
  return effort.cost <= kCheapCost && reads_little ? RecomputeCost::Cheap : RecomputeCost::Costly;
}

}  // namespace

std::vector<RecomputeCost> recompute_costs(const ir::Graph& graph) {
  const std::vector<bool> stored = find_stored(graph);
  std::vector<RecomputeCost> costs(graph.values.size(), RecomputeCost::Costly);
  std::vector<Effort> efforts(graph.values.size());
  for (const ir::Node& node : graph.nodes) {
    for (ValueId v = node.result; v < node.result + node.result_count; ++v)
      efforts[v] = {0, graph.type(v).bytes()};
    const ValueId value = node.result;
    const bool is_fusible = node.family() == Family::Pointwise ||
                            node.family() == Family::Indexed || node.family() == Family::Reduction;
    if (node.prim == Prim::Scalar || node.prim == Prim::Constant) {
      efforts[value] = {};
    } else if (node.prim == Prim::View) {
      efforts[value] = effort_of_view(graph, node, efforts[node.operands[0]]);
    } else if (is_fusible && !stored[value]) {
      const Effort effort = effort_of_computing(graph, node, efforts);
      costs[value] = ir::choose(classify(graph.type(value), effort));
      // Capped at what is surely too much, since long chains would otherwise overflow.
      efforts[value] = {std::min(effort.cost, kTooCostly),
                        std::min(effort.bytes_read, 2 * graph.type(value).bytes())};
    }
  }
  return costs;
}

}  // namespace tarry::cpu
