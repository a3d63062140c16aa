#include "pjrt/backend.h"

#include <algorithm>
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

std::vector<GroupCalls> calls_by_group(const ir::Graph& graph) {
  std::vector<GroupCalls> all;
  for (const ir::Node& node : graph.nodes) {
    if (!is_collective(node.prim)) continue;
    const auto group = std::static_pointer_cast<const Group>(node.callee);
    auto calls = std::ranges::find(all, group, &GroupCalls::group);
    if (calls == all.end()) calls = all.insert(calls, {group});
    calls->collectives.push_back(describe_collective(graph, node));
  }
  return all;
}

// The other ranks' programs may differ from this one, and be optimised in other ways.
void require_every_collective(const ir::Graph& graph, const LoadedExecutable& executable) {
  const auto given = std::ranges::count_if(graph.nodes, ir::is_collective, &ir::Node::prim);
  if (const auto kept = std::ssize(executable.collectives()); kept != given)
    throw runtime::DeviceError(concat("XLA has made ", kept, " collectives out of ", given,
                                      ", so they might not match those of the other ranks"));
}

// Turns the parts of a graph into the steps of a program, in order.
class ProgramBuilder {
 public:
  ProgramBuilder(const Transfers& transfers, const hlo::Target& target, const ir::Graph& graph,
                 const std::vector<bool>& donatable)
      : transfers_(transfers),
        target_(target),
        graph_(graph),
        input_count_(static_cast<int>(donatable.size())),
        places_(graph, input_count_) {
    for (int input = 0; input < input_count_; ++input) {
      if (!donatable[input]) continue;
      const ValueId output = graph.outputs[outputs_.size()];
      new_value_of_[input] = outputs_.emplace_back(places_.of(output));
    }
    for (const ir::Node& node : graph.nodes) {
      if (node.prim != Prim::Input) continue;
      const ir::Sharding* const sharding = graph.placement.of(node.attrs[0]);
      shardings_[static_cast<int>(node.attrs[0])] = sharding;
      memory_.inputs += Layout{graph.type(node.result), sharding}.shard_type().bytes();
    }
  }

  void add_host_call(const ir::Node& node) {
    Program::PluginStep step{.info = {node.callee->name(), {node.origin}}, .call = node};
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
    const std::string& platform = transfers_.client.devices().platform;
    hlo::Options options{.target = target_, .pads = true};
    for (ValueId input : replaced)
      options.replaces.push_back(input == ir::kNoValue ? -1 : part.graph.producer(input).attrs[0]);

    Program::PluginStep step{.info = {concat(platform, " program")},
                             .can_fail = part.graph.token != ir::kNoValue,
                             .groups = calls_by_group(part.graph)};
    step.has_flag =
        step.can_fail || std::ranges::count(replaced, ir::kNoValue) < std::ssize(replaced);
    const int flag = static_cast<int>(part.inputs.size());
    if (step.has_flag)
      part.graph = ir::make_checks_an_output(std::move(part.graph), replaced, flag);
    part.graph.placement = {graph_.placement.partitions, {}, graph_.placement.numerics};
    for (ValueId input : part.inputs)
      part.graph.placement.shardings.push_back(shardings_[places_.of(input)]);

    hlo::Translation translation = hlo::translate(part.graph, options);
    const hlo::Module& module = translation.module;
    for (int input : translation.inputs) {
      if (input != flag) step.inputs.push_back(places_.of(part.inputs[input]));
    }
    for (ValueId output : part.outputs) step.outputs.push_back(places_.of(output));
    for (const hlo::Instruction& each : module.main.instructions) {
      if (each.op == hlo::Op::Parameter)
        step.parameters.push_back(layout_of(each.results[0], each.sharding));
    }
    step.executable = executable_of(Source(transfers_.client, module));
    if (module.replicas > 1) require_every_collective(part.graph, *step.executable);
    step.temporary_bytes = step.executable->temporary_bytes();
    step.results = results_of(module, *step.executable);
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      shardings_[step.outputs[i]] = step.results[i].sharding;
      if (options.replaces[i] >= 0) memory_.aliased += step.results[i].shard_type().bytes();
    }
    step.aliased_result = module.aliased_result;
    step.vectors = std::move(translation.vectors);
    step.scalars = std::move(translation.scalars);
    steps_.push_back(std::move(step));
  }

  std::shared_ptr<Program> finish() && {
    const int partitions = graph_.placement.partitions;
    std::vector<const ir::Sharding*> shardings;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Layout layout{graph_.type(graph_.outputs[i]), shardings_[outputs_[i]]};
      memory_.outputs += layout.shard_type().bytes();
      if (partitions > 1)
        shardings.push_back(layout.sharding != nullptr
                                ? layout.sharding
                                : ir::Sharding::replicated(layout.type, partitions));
    }
    return std::make_shared<Program>(transfers_, std::move(steps_), input_count_, places_.count(),
                                     std::move(outputs_), memory_, std::move(shardings));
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

  // A shape is padded, and its sharding knows the array's own.
  static Layout layout_of(const hlo::Shape& shape, const ir::Sharding* sharding) {
    return {sharding != nullptr ? sharding->type
                                : ir::Type{static_cast<ir::DType>(shape.element), shape.dims},
            sharding};
  }

  std::vector<Layout> results_of(const hlo::Module& module,
                                 const LoadedExecutable& executable) const {
    std::vector<Layout> layouts;
    std::vector<ir::Type> types;
    for (hlo::Ref result : module.main.results) {
      layouts.push_back(
          layout_of(module.main.shape(result), module.result_shardings[layouts.size()]));
      types.push_back(layouts.back().type);
    }
    if (module.partitions == 1) return layouts;
    const std::vector<const ir::Sharding*> chosen = executable.result_shardings(types);
    for (size_t i = 0; i < layouts.size(); ++i) layouts[i].sharding = chosen[i];
    return layouts;
  }

  // The layers of a model that host calls divide often have the same text.
  std::shared_ptr<const LoadedExecutable> executable_of(const Source& source) {
    const auto [known, added] = executables_.try_emplace(source.stablehlo);
    if (added) known->second = transfers_.load(source);
    return known->second;
  }

  const Transfers& transfers_;
  hlo::Target target_;
  const ir::Graph& graph_;
  int input_count_;
  Places places_;
  std::vector<int> outputs_;                      // places
  std::map<int, int> new_value_of_;               // the place of each donatable input's new value
  std::map<int, const ir::Sharding*> shardings_;  // by place
  runtime::MemoryUse memory_;
  std::vector<Program::PluginStep> steps_;
  std::map<std::string, std::shared_ptr<const LoadedExecutable>> executables_;
};

std::shared_ptr<Program> build(const Transfers& transfers, const hlo::Target& target,
                               const ir::Graph& graph, const std::vector<bool>& donatable) {
  ProgramBuilder builder(transfers, target, graph, donatable);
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

}  // namespace

std::shared_ptr<const runtime::Executable> Backend::compile(
    ir::Graph graph, const std::vector<bool>& donatable, std::span<const runtime::RuntimeScalar>) {
  const Client::Devices& devices = transfers_.client.devices();
  hlo::Target target{.widens_matmuls = devices.platform == "cpu",
                     .has_wide_integers = devices.platform == "cpu" || devices.platform == "cuda",
                     .is_cuda = devices.platform == "cuda",
                     .compute_capability = devices.compute_capability};
  try {
    return build(transfers_, target, graph, donatable);
  } catch (const runtime::DeviceError& error) {
    // Which shapes cuDNN takes depends on its release and the card, and only compiling tells.
    const bool attends = std::ranges::any_of(graph.nodes, [](const ir::Node& node) {
      return node.prim == Prim::Attention || node.prim == Prim::AttentionBackward;
    });
    if (!attends || target.compute_capability == 0 || error.is_out_of_memory) throw;
  }
  ++runtime::counter("PjrtCudnnRefusal");
  target.compute_capability = 0;
  return build(transfers_, target, graph, donatable);
}

}  // namespace tarry::pjrt
