// Checks as data, for backends whose programs cannot stop early.
#include <algorithm>

#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry::ir {
namespace {

// The Writes and Scatters that lead from `input` to `output`, or nothing if anything else does.
std::vector<int> updates_between(const Graph& graph, ValueId input, ValueId output) {
  std::vector<int> updates;
  for (ValueId value = graph.strip_aliases(output); value != input;) {
    const Node& node = graph.producer(value);
    if (Graph::tied_operand(node, 0) != 0) return {};
    updates.push_back(graph.values[value].node);
    value = graph.strip_aliases(node.operands[0]);
  }
  return updates;
}

}  // namespace

// A small update of a large input is itself made conditional, which keeps it small and in place.
// That works only after the last check, when the flag is known.
Graph make_checks_an_output(Graph graph, const std::vector<ValueId>& replaces, int earlier) {
  std::vector<int64_t> inputs;
  for (ValueId input : replaces)
    inputs.push_back(input == kNoValue ? -1 : graph.producer(input).attrs[0]);
  graph = hoist_failures(std::move(graph));
  std::vector<ValueId> by_index;
  int last_check = -1;
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    if (node.prim == Prim::Check) last_check = n;
    if (node.prim != Prim::Input) continue;
    by_index.resize(std::max<size_t>(by_index.size(), node.attrs[0] + 1));
    by_index[node.attrs[0]] = node.result;
  }
  std::vector<bool> conditional(graph.nodes.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] < 0) continue;
    const std::vector<int> updates = updates_between(graph, by_index[inputs[i]], graph.outputs[i]);
    if (updates.empty() || updates.back() < last_check) continue;
    for (int n : updates) conditional[n] = true;
    inputs[i] = -1;
  }

  Builder builder;
  Expr ok(builder, earlier < 0 ? builder.integer(DType::Bool, 1)
                               : builder.add(Prim::Input, {}, {DType::Bool, {}}, {earlier}));
  std::vector<ValueId> image(graph.values.size(), kNoValue);
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    Node node = graph.nodes[n];
    if (node.prim == Prim::Token) continue;
    for (ValueId& operand : node.operands) operand = image[operand];
    builder.set_origin(node.origin);
    if (node.prim == Prim::Check) {
      ok = ok & Expr(builder, node.operands[1]);
      continue;
    }
    if (conditional[n]) {
      const Expr given(builder, node.operands[1]);
      if (node.prim == Prim::Scatter) {
        node.operands[1] = where(ok, given.unexpanded(), -1).expand(given.shape()).id();
      } else {
        const ValueId old =
            builder.view(node.operands[0], graph.region(graph.nodes[n]), Graph::shift(node));
        node.operands[1] = where(ok, given, Expr(builder, old)).id();
      }
    }
    const ValueId first = builder.add(node, graph.result_types(graph.nodes[n]));
    for (int i = 0; i < node.result_count; ++i) image[node.result + i] = first + i;
  }
  std::vector<ValueId> outputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Expr value(builder, image[graph.outputs[i]]);
    if (inputs[i] >= 0)
      value = where(ok, value, Expr(builder, image[by_index[inputs[i]]]).reshape(value.shape()));
    outputs.push_back(value.id());
  }
  outputs.push_back(ok.id());
  return std::move(builder).finish(outputs);
}

}  // namespace tarry::ir
