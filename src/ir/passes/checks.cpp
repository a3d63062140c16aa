// Checks as data, for backends whose programs cannot stop early.
#include <algorithm>

#include "ir/collective.h"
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

// Whether `ok` holds for every member of the collective's group.
Expr holds_for_all(const Expr& ok, const Node& collective) {
  Builder& builder = ok.builder();
  const Expr own = ok.to(DType::I32).reshape({1});
  const Node least{
      Prim::AllReduce, {own.id()}, {static_cast<int64_t>(Prim::Min)}, collective.callee};
  return Expr(builder, builder.add(least, {&own.type(), 1})).reshape({}).to(DType::Bool);
}

// True, but not known to be before `x` has been computed.
Expr after(const Expr& x) {
  const Expr first = x.narrow(0, 0, 1).reshape({}).to(DType::F32);
  return ~((first < 0) & (first > 1));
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
  bool has_collectives = false;
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    if (node.prim == Prim::Check || is_collective(node.prim)) last_check = n;
    has_collectives |= is_collective(node.prim);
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
  Expr own_checks = ok;
  std::vector<ValueId> image(graph.values.size(), kNoValue);
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    Node node = graph.nodes[n];
    if (node.prim == Prim::Token) continue;
    for (ValueId& operand : node.operands) operand = image[operand];
    builder.set_origin(node.origin);
    if (node.prim == Prim::Check) {
      ok = ok & Expr(builder, node.operands[1]);
      own_checks = own_checks & Expr(builder, node.operands[1]);
      continue;
    }
    if (is_collective(node.prim)) {
      // XLA drops an all-reduce whose operand it can prove to be the same in every process. So the
      // operands depend on this process's own checks, even if they are constants.
      ok = holds_for_all(ok, node) & own_checks;
      const Expr given(builder, node.operands[0]);
      node.operands = {where(ok, given, ok.to(given.dtype())).id()};
      image[node.result] = builder.add(node, {&graph.type(node.result), 1});
      ok = ok & after({builder, image[node.result]});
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
  if (has_collectives) outputs.push_back(own_checks.id());
  outputs.push_back(ok.id());
  return std::move(builder).finish(outputs);
}

}  // namespace tarry::ir
