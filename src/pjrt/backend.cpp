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

// Turns the parts of a graph into the steps of a program, in order.
class ProgramBuilder {
 public:
  using Load = std::function<std::shared_ptr<const LoadedExecutable>(const std::string& stablehlo)>;

  ProgramBuilder(const Client& client, const ir::Graph& graph, const std::vector<bool>& donatable,
                 Load load)
      : client_(client),
        graph_(graph),
        load_(std::move(load)),
        input_count_(static_cast<int>(donatable.size())),
        places_(graph, input_count_) {
    for (int input = 0; input < input_count_; ++input) {
      if (!donatable[input]) continue;
      const ValueId output = graph.outputs[outputs_.size()];
      new_value_of_[input] = outputs_.emplace_back(places_.of(output));
      memory_.outputs += graph.type(output).bytes();
    }
    for (const ir::Node& node : graph.nodes) {
      if (node.prim == Prim::Input) memory_.inputs += graph.type(node.result).bytes();
    }
  }

  void add_host_call(const ir::Node& node) {
    Program::Step step{.info = {node.callee->name(), {node.origin}}, .call = node};
    const auto add_unless_token = [&](std::vector<int>& places, ValueId value) {
      if (graph_.type(value).dtype != ir::DType::Token) places.push_back(places_.of(value));
    };
    for (ValueId operand : node.operands) add_unless_token(step.inputs, operand);
    for (ValueId result = node.result; result < node.result + node.result_count; ++result)
      add_unless_token(step.outputs, result);
    steps_.push_back(std::move(step));
  }

  void add_device_program(ir::Part part, bool may_overwrite_inputs) {
    const std::vector<ValueId> replaced = may_overwrite_inputs
                                              ? replaced_inputs(part)
                                              : std::vector(part.outputs.size(), ir::kNoValue);
    const std::vector<int> result_in_place_of = alias(part, replaced);
    if (part.graph.token != ir::kNoValue)
      part.graph = ir::make_checks_an_output(std::move(part.graph), replaced);

    // XLA's CPU compiler accepts a product of halves with float32 sums, but can run only some.
    const auto halves = client_.platform() == "cpu" ? hlo::Halves::Widened : hlo::Halves::AsStored;
    hlo::Translation translation = hlo::translate(part.graph, true, halves);
    Program::Step step{.info = {concat(client_.platform(), " program")}};
    for (int input : translation.inputs) {
      translation.module.aliased_result[step.inputs.size()] = result_in_place_of[input];
      step.aliased_result.push_back(result_in_place_of[input]);
      step.inputs.push_back(places_.of(part.inputs[input]));
      step.dtypes.push_back(graph_.type(part.inputs[input]).dtype);
    }
    for (ValueId output : part.outputs) step.outputs.push_back(places_.of(output));
    for (ValueId output : part.graph.outputs) step.results.push_back(part.graph.type(output));
    step.vectors = std::move(translation.vectors);
    step.executable = executable_of(to_stablehlo(translation.module));
    steps_.push_back(std::move(step));
  }

  std::shared_ptr<Program> finish() && {
    return std::make_shared<Program>(client_, std::move(steps_), input_count_, places_.count(),
                                     std::move(outputs_), memory_);
  }

 private:
  // By output of the part: the Input that it is the new value of and can replace, if any.
  std::vector<ValueId> replaced_inputs(const ir::Part& part) {
    std::map<int, size_t> output_at;
    for (size_t i = 0; i < part.outputs.size(); ++i) output_at[places_.of(part.outputs[i])] = i;
    std::vector<ValueId> replaced(part.outputs.size(), ir::kNoValue);
    for (const ir::Node& node : part.graph.nodes) {
      if (node.prim != Prim::Input) continue;
      const auto next = new_value_of_.find(places_.of(part.inputs[node.attrs[0]]));
      if (next == new_value_of_.end() || !output_at.contains(next->second)) continue;
      const size_t output = output_at[next->second];
      const ir::Type& type = part.graph.type(node.result);
      if (type.dtype == part.graph.type(part.graph.outputs[output]).dtype && type.numel() > 0)
        replaced[output] = node.result;
    }
    return replaced;
  }

  // By input of the part: the output that takes over its memory, or -1.
  std::vector<int> alias(const ir::Part& part, const std::vector<ValueId>& replaced) {
    std::vector<int> outputs(part.inputs.size(), -1);
    for (int output = 0; output < std::ssize(replaced); ++output) {
      if (replaced[output] == ir::kNoValue) continue;
      outputs[part.graph.producer(replaced[output]).attrs[0]] = output;
      memory_.aliased += part.graph.type(replaced[output]).bytes();
    }
    return outputs;
  }

  // The layers of a model that host calls divide often have the same text.
  std::shared_ptr<const LoadedExecutable> executable_of(std::string stablehlo) {
    const auto [known, added] = executables_.try_emplace(std::move(stablehlo));
    if (added) known->second = load_(known->first);
    return known->second;
  }

  const Client& client_;
  const ir::Graph& graph_;
  Load load_;
  int input_count_;
  Places places_;
  std::vector<int> outputs_;         // places
  std::map<int, int> new_value_of_;  // the place of each donatable input's new value
  runtime::MemoryUse memory_;
  std::vector<Program::Step> steps_;
  std::map<std::string, std::shared_ptr<const LoadedExecutable>> executables_;
};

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
  ProgramBuilder builder(client_, graph, donatable,
                         [this](const std::string& text) { return load_or_compile(text); });
  std::vector<ir::Part> parts = ir::partition(graph);
  for (ir::Part& part : parts) {
    // After any other part a host call could still fail, and must then find the inputs whole.
    const bool is_last = &part == &parts.back();
    if (part.host_node >= 0) {
      builder.add_host_call(graph.nodes[part.host_node]);
    } else {
      builder.add_device_program(std::move(part), is_last);
    }
  }
  return std::move(builder).finish();
}

}  // namespace tarry::pjrt
