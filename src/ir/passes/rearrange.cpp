// The passes that drop nodes or change their order.
#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/passes.h"

namespace tarry::ir {
namespace {

// Extends a set of nodes to everything that they depend on.
void close_over_operands(const Graph& graph, std::vector<bool>& marked) {
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    if (!marked[n]) continue;
    for (ValueId operand : graph.nodes[n].operands) marked[graph.values[operand].node] = true;
  }
}

Graph rearrange(Graph graph, const std::vector<int>& order) {
  if (order.size() == graph.nodes.size() && std::ranges::is_sorted(order)) return graph;
  Graph result;
  result.nodes.reserve(order.size());
  result.values.reserve(graph.values.size());
  std::vector<ValueId> new_id(graph.values.size(), kNoValue);
  for (int n : order) {
    Node& node = graph.nodes[n];
    for (ValueId& operand : node.operands) operand = new_id[operand];
    const auto first = static_cast<ValueId>(result.values.size());
    for (int i = 0; i < node.result_count; ++i) {
      new_id[node.result + i] = first + i;
      result.values.push_back(
          {std::move(graph.values[node.result + i].type), static_cast<int>(result.nodes.size())});
    }
    node.result = first;
    result.nodes.push_back(std::move(node));
  }
  for (ValueId output : graph.outputs) result.outputs.push_back(new_id[output]);
  if (graph.token != kNoValue) result.token = new_id[graph.token];
  return result;
}

void collect(const std::vector<bool>& marked, bool wanted, std::vector<int>& order) {
  for (int n = 0; n < std::ssize(marked); ++n) {
    if (marked[n] == wanted) order.push_back(n);
  }
}

}  // namespace

Graph remove_dead_code(Graph graph) {
  std::vector<bool> live(graph.nodes.size());
  for (ValueId output : graph.outputs) live[graph.values[output].node] = true;
  if (graph.token != kNoValue) live[graph.values[graph.token].node] = true;
  close_over_operands(graph, live);
  std::vector<int> order;
  collect(live, true, order);
  return rearrange(std::move(graph), order);
}

Graph hoist_overtaken_views(Graph graph) {
  const int count = static_cast<int>(graph.nodes.size());
  std::vector<int> first_update(graph.values.size(), count);
  // By node: the one that it comes before, or itself.
  std::vector<int> places(count);
  std::iota(places.begin(), places.end(), 0);
  std::vector<int> order = places;
  for (int n = 0; n < count; ++n) {
    const Node& node = graph.nodes[n];
    for (int i = 0; i < node.result_count && Graph::tied_operand(node, i) >= 0; ++i) {
      int& first = first_update[graph.strip_views(node.operands[Graph::tied_operand(node, i)])];
      first = std::min(first, n);
    }
    if (node.prim != Prim::View) continue;
    const int update = first_update[node.operands[0]];
    if (update == count || graph.is_alias(node)) continue;
    const ValueId shift = Graph::shift(node);
    if (shift != kNoValue && graph.producer(shift).prim != Prim::Scalar) continue;
    places[n] = update;
    if (shift != kNoValue)
      places[graph.values[shift].node] = std::min(places[graph.values[shift].node], update);
  }
  if (places == order) return graph;
  std::ranges::stable_sort(order, {}, [&](int n) { return std::pair(places[n], places[n] == n); });
  return rearrange(std::move(graph), order);
}

Graph hoist_failures(Graph graph) {
  std::vector<bool> early(graph.nodes.size());
  // An update that moves ahead of a read of the old value could not be made in place.
  std::vector<bool> is_updated_early(graph.values.size());
  const auto is_overtaken = [&](ValueId x) { return is_updated_early[graph.strip_views(x)]; };
  for (size_t n = early.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    early[n] = early[n] || node.can_fail() || std::ranges::any_of(node.operands, is_overtaken);
    if (!early[n]) continue;
    for (ValueId operand : node.operands) early[graph.values[operand].node] = true;
    if (Graph::tied_operand(node, 0) < 0 || node.prim == Prim::HostCall) continue;
    const ValueId base = graph.strip_views(node.operands[0]);
    if (graph.type(base).rank() > 0) is_updated_early[base] = true;
  }
  std::vector<int> order;
  collect(early, true, order);
  collect(early, false, order);
  return rearrange(std::move(graph), order);
}

}  // namespace tarry::ir
