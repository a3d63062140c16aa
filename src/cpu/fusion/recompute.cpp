#include "cpu/fusion/recompute.h"

#include <algorithm>

namespace tarry::cpu {
namespace {

using ir::Family;
using ir::Prim;
using ir::ValueId;

constexpr int kCheapCost = 8;
constexpr int kFreeCost = 24;

// What computing a value from memory takes, with everything before it inlined.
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

}  // namespace

std::vector<RecomputeCost> recompute_costs(const ir::Graph& graph) {
  const std::vector<bool> stored = find_stored(graph);
  std::vector<RecomputeCost> cheap(graph.values.size(), RecomputeCost::Costly);
  std::vector<Effort> efforts(graph.values.size());
  const bool sizes_vary = graph.sizes != ir::Sizes::Fixed;
  for (const ir::Node& node : graph.nodes) {
    for (ValueId v = node.result; v < node.result + node.result_count; ++v) {
      efforts[v] = {0, graph.type(v).bytes()};
    }
    const ValueId value = node.result;
    if (node.prim == Prim::Scalar || node.prim == Prim::Constant) {
      efforts[value] = {};
    } else if (node.prim == Prim::View) {
      const Effort base = efforts[node.operands[0]];
      const bool repeats = graph.type(value).numel() > graph.type(node.operands[0]).numel();
      // A costly value that is repeated is hoisted or stored, so it does not weigh on its users.
      const int cost = repeats && base.cost > kCheapCost ? 0 : base.cost;
      const int64_t bytes = std::min(base.bytes_read, graph.type(value).bytes());
      // How often it repeats may vary, and must then decide nothing. Nor must a table's size.
      efforts[value] = {cost, sizes_vary && repeats ? std::min<int64_t>(bytes, 1) : bytes};
    } else if (node.family() == Family::Pointwise || node.family() == Family::Indexed ||
               node.family() == Family::Reduction) {
      if (stored[value]) continue;
      Effort effort{node.family() == Family::Reduction ? kFreeCost + 1 : info(node.prim).cost};
      for (auto it = node.operands.begin(); it != node.operands.end(); ++it) {
        if (std::find(node.operands.begin(), it, *it) != it) continue;
        const bool hoisted = graph.type(*it).rank() == 0 && graph.type(value).rank() > 0;
        effort.cost += hoisted ? 0 : efforts[*it].cost;
        effort.bytes_read += efforts[*it].bytes_read;
      }
      const int64_t bytes = graph.type(value).bytes();
      if (sizes_vary && node.prim == Prim::Gather) effort.bytes_read = 2 * bytes;
      if (graph.type(value).rank() == 0 && effort.bytes_read == 0 && effort.cost <= kFreeCost) {
        cheap[value] = RecomputeCost::Free;
      } else if (effort.cost <= kCheapCost && effort.bytes_read <= bytes + bytes / 4) {
        cheap[value] = RecomputeCost::Cheap;
      }
      efforts[value] = {std::min(effort.cost, kFreeCost + 1),
                        std::min(effort.bytes_read, 2 * bytes)};
    }
  }
  return cheap;
}

}  // namespace tarry::cpu
