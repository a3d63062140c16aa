// Lowers the first iteration of a loop as its body.
#include <algorithm>
#include <utility>

#include "ir/expr.h"
#include "ir/loop.h"
#include "ir/passes.h"
#include "ir/text.h"
#include "trace/tape/lowerer.h"

namespace tarry::trace {

using ir::DType;
using ir::Prim;
using ir::ValueId;
using Source = TapeLoop::Source;

// A body has no runtime scalars. What it computes from them alone is computed outside it instead,
// and joins the `operands`, as the body's Inputs after those that they have so far.
ir::Graph Lowerer::hoist_scalars(const ir::Graph& body, ir::ValueIds& operands) {
  std::vector<ValueId> outside(body.values.size(), ir::kNoValue);
  std::vector<bool> is_used_inside(body.values.size());
  for (ValueId output : body.outputs) is_used_inside[output] = true;
  for (const ir::Node& node : body.nodes) {
    const bool is_source = node.prim == Prim::Scalar || node.prim == Prim::Constant;
    const bool is_scalar =
        node.family() == ir::Family::Pointwise && body.type(node.result).rank() == 0;
    ir::ValueIds mapped = node.operands;
    for (ValueId& operand : mapped) operand = outside[operand];
    if (is_source || (is_scalar && std::ranges::count(mapped, ir::kNoValue) == 0)) {
      outside[node.result] = builder_.add(node.prim, mapped, body.type(node.result), node.attrs);
      continue;
    }
    for (ValueId operand : node.operands) is_used_inside[operand] = true;
  }

  const int64_t first = std::ssize(operands) + 1;
  std::vector<int64_t> numbers(outside.size(), -1);
  for (ValueId value = 0; value < std::ssize(outside); ++value) {
    if (outside[value] == ir::kNoValue || !is_used_inside[value] ||
        body.producer(value).prim == Prim::Constant)
      continue;
    operands.push_back(outside[value]);
    numbers[value] = std::ssize(operands);
  }
  const int64_t added = std::ssize(operands) + 1 - first;
  ir::Builder builder;
  const ir::ValueIds outputs = builder.import(body, [&](const ir::Node& node, const auto&) {
    int64_t number = numbers[node.result];
    if (node.prim == Prim::Input) number = node.attrs[0] + (node.attrs[0] >= first ? added : 0);
    return number < 0 ? ir::kNoValue
                      : builder.add(Prim::Input, {}, body.type(node.result), {number});
  });
  return ir::remove_dead_code(std::move(builder).finish(outputs));
}

void Lowerer::add_loop(const TapeLoop& loop, const std::vector<bool>& needed) {
  Lowerer inner(tape_, target_, sample_);
  inner.loop_ = &loop;
  inner.iteration_ = inner.builder_.add(Prim::Input, {}, {DType::I64, {}}, {0});

  // The first carried value says whether every check has held.
  ir::ValueIds operands{builder_.integer(DType::Bool, 1)};
  ir::ValueIds scanned;
  std::vector<std::pair<int, ir::Type>> carried;  // the role that gives the next value
  int64_t inputs = 2;
  for (const Source source : {Source::Carried, Source::Invariant, Source::Scanned}) {
    for (const TapeLoop::Role& role : loop.roles) {
      if (role.source != source) continue;
      const ValueId first = storage(role.slots[0], in_ir(*role.type));
      const ir::Type type = builder_.type(first);
      inner.current_[role.slots[0]] = inner.builder_.add(Prim::Input, {}, type, {inputs++});
      if (source == Source::Carried) carried.emplace_back(role.carried_from, type);
      if (source != Source::Scanned) {
        operands.push_back(first);
        continue;
      }
      for (int slot : role.slots) scanned.push_back(as(storage(slot, in_ir(*role.type)), type));
    }
  }

  for (int e = loop.first; e < loop.first + loop.period; ++e) {
    inner.builder_.set_origin(e);
    if (needed[e]) inner.inline_fragment(tape_.entries()[e]);
  }
  ir::ValueIds outputs;
  for (const auto& [role, type] : carried)
    outputs.push_back(inner.as(inner.current_[loop.roles[role].slots[0]], type));
  for (const TapeLoop::Role& role : loop.roles) {
    if (role.is_collected) outputs.push_back(inner.current_[role.slots[0]]);
  }
  assumptions.insert(assumptions.end(), inner.assumptions.begin(), inner.assumptions.end());
  const auto first_runtime_scalar =
      static_cast<int>(tape_.entries()[loop.first].first_runtime_scalar);
  const auto runtime_scalars = static_cast<int>(loop.steps.size());
  for (int w = runtime_scalars; w < loop.count * runtime_scalars; ++w)
    assumptions.push_back({first_runtime_scalar + w, first_runtime_scalar + w - runtime_scalars,
                           loop.steps[w % runtime_scalars]});

  const auto body = std::make_shared<ir::LoopBody>();
  body->graph =
      hoist_scalars(ir::remove_dead_code(std::move(inner.builder_).finish(outputs)), operands);
  const bool has_checks = body->graph.token != ir::kNoValue;
  body->graph = ir::make_checks_an_output(std::move(body->graph),
                                          std::vector(outputs.size(), ir::kNoValue), 1);
  std::ranges::rotate(body->graph.outputs, body->graph.outputs.end() - 1);
  ir::verify(body->graph);
  body->count = loop.count;
  body->carried = static_cast<int>(carried.size()) + 1;
  body->invariant = static_cast<int>(operands.size()) - body->carried;
  body->text = concat("of ", loop.count, " iterations");

  std::vector<ir::Type> results;
  for (int i = 0; i < std::ssize(body->graph.outputs); ++i)
    results.insert(results.end(), i < body->carried ? 1 : loop.count,
                   body->graph.type(body->graph.outputs[i]));
  operands.insert(operands.end(), scanned.begin(), scanned.end());
  const ValueId ok = builder_.add({Prim::Loop, std::move(operands), {}, body}, results);
  if (has_checks) builder_.check(ok);

  // Later iterations' values replace earlier ones'.
  for (int i = 0; i < loop.count; ++i) {
    ValueId next = ok + body->carried + i;
    for (const TapeLoop::Role& role : loop.roles) {
      if (role.is_collected) current_[role.slots[i]] = std::exchange(next, next + loop.count);
    }
  }
  for (int i = 0; i < std::ssize(carried); ++i)
    current_[loop.roles[carried[i].first].slots.back()] = ok + 1 + i;
}

}  // namespace tarry::trace
