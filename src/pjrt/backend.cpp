#include "pjrt/backend.h"

#include <unordered_map>

#include "ir/partition.h"
#include "ir/passes.h"
#include "ir/text.h"
#include "pjrt/program.h"
#include "runtime/metrics.h"

namespace tarry::pjrt {
namespace {

using ir::Prim;
using ir::ValueId;

// Numbers the values that pass between parts, after the inputs.
class Places {
 public:
  Places(const ir::Graph& graph, int input_count) : graph_(graph), count_(input_count) {}

  int of(ValueId value) {
    value = graph_.strip_aliases(value);
    const ir::Node& node = graph_.producer(value);
    if (node.prim == Prim::Input) return static_cast<int>(node.attrs[0]);
    const auto [entry, added] = places_.try_emplace(value, count_);
    if (added) ++count_;
    return entry->second;
  }
  int count() const { return count_; }

 private:
  const ir::Graph& graph_;
  std::unordered_map<ValueId, int> places_;
  int count_;
};

Program::Step host_step(const ir::Graph& graph, const ir::Node& node, Places& places) {
  Program::Step step{.info = {node.callee->name(), {node.origin}}, .call = node};
  for (ValueId operand : node.operands) {
    if (graph.type(operand).dtype != ir::DType::Token) step.inputs.push_back(places.of(operand));
  }
  for (ValueId result = node.result; result < node.result + node.result_count; ++result) {
    if (graph.type(result).dtype != ir::DType::Token) step.outputs.push_back(places.of(result));
  }
  return step;
}

// By output of the part: the Input that it is the new value of and can replace, if any.
std::vector<ValueId> replaced_inputs(const ir::Part& part, Places& places,
                                     const std::map<int, int>& successor) {
  std::map<int, size_t> output_at;
  for (size_t i = 0; i < part.outputs.size(); ++i) output_at[places.of(part.outputs[i])] = i;
  std::vector<ValueId> replaces(part.outputs.size(), ir::kNoValue);
  for (const ir::Node& node : part.graph.nodes) {
    if (node.prim != Prim::Input) continue;
    const auto next = successor.find(places.of(part.inputs[node.attrs[0]]));
    if (next == successor.end() || !output_at.contains(next->second)) continue;
    const size_t i = output_at[next->second];
    const ir::Type& type = part.graph.type(node.result);
    if (type.dtype == part.graph.type(part.graph.outputs[i]).dtype && type.numel() > 0)
      replaces[i] = node.result;
  }
  return replaces;
}

}  // namespace

std::unique_ptr<LoadedExecutable> Backend::load_or_compile(const std::string& stablehlo) {
  const std::string key = concat(identity_, '\n', stablehlo);
  if (const std::optional<std::string> bytes = disk_.load(key)) {
    try {
      return client_.deserialise(*bytes);
    } catch (const runtime::DeviceError&) {
      disk_.reject(key);
    }
  }
  std::unique_ptr<LoadedExecutable> executable = client_.compile(stablehlo);
  ++runtime::counter("PjrtCompile");
  if (const std::optional<std::string> bytes = executable->serialise()) disk_.store(key, *bytes);
  return executable;
}

std::shared_ptr<const runtime::Executable> Backend::compile(ir::Graph graph,
                                                            const std::vector<bool>& donatable,
                                                            std::span<const runtime::Word>) {
  const int input_count = static_cast<int>(donatable.size());
  Places places(graph, input_count);
  runtime::MemoryUse memory;
  std::vector<int> outputs;
  std::map<int, int> successor;  // the place of each input's new value
  for (int i = 0; i < input_count; ++i) {
    if (!donatable[i]) continue;
    const ValueId output = graph.outputs[outputs.size()];
    successor[i] = outputs.emplace_back(places.of(output));
    memory.outputs += graph.type(output).bytes();
  }
  for (const ir::Node& node : graph.nodes) {
    if (node.prim == Prim::Input) memory.inputs += graph.type(node.result).bytes();
  }

  std::vector<ir::Part> parts = ir::partition(graph);
  std::vector<Program::Step> steps;
  std::map<std::string, std::shared_ptr<const LoadedExecutable>> executables;
  for (ir::Part& part : parts) {
    if (part.host_node >= 0) {
      steps.push_back(host_step(graph, graph.nodes[part.host_node], places));
      continue;
    }
    // After any other part, a host call could still fail.
    const std::vector<ValueId> replaces =
        replaced_inputs(part, places, &part == &parts.back() ? successor : std::map<int, int>());
    std::vector<int> aliased(part.inputs.size(), -1);
    for (int i = 0; i < std::ssize(replaces); ++i) {
      if (replaces[i] == ir::kNoValue) continue;
      aliased[part.graph.producer(replaces[i]).attrs[0]] = i;
      memory.aliased += part.graph.type(replaces[i]).bytes();
    }
    if (part.graph.token != ir::kNoValue)
      part.graph = ir::make_checks_an_output(std::move(part.graph), replaces);

    hlo::Translation translation = hlo::translate(part.graph, true);
    Program::Step& step = steps.emplace_back();
    step.info.name = concat(client_.platform(), " program");
    for (int input : translation.inputs) {
      translation.module.aliased_result[step.inputs.size()] = aliased[input];
      step.aliased_result.push_back(aliased[input]);
      step.inputs.push_back(places.of(part.inputs[input]));
      step.dtypes.push_back(graph.type(part.inputs[input]).dtype);
    }
    for (ValueId output : part.outputs) step.outputs.push_back(places.of(output));
    for (ValueId output : part.graph.outputs) step.results.push_back(part.graph.type(output));
    step.vectors = std::move(translation.vectors);
    const auto [known, added] = executables.try_emplace(to_stablehlo(translation.module));
    if (added) known->second = load_or_compile(known->first);
    step.executable = known->second;
  }
  return std::make_shared<Program>(client_, std::move(steps), input_count, places.count(),
                                   std::move(outputs), memory);
}

}  // namespace tarry::pjrt
