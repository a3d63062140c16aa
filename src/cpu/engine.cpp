#include "cpu/engine.h"

#include <map>
#include <set>

#include "cpu/bind.h"
#include "cpu/emit.h"
#include "cpu/matmul.h"

namespace tarry::cpu {

std::shared_ptr<const runtime::Executable> Engine::compile(ir::Graph graph,
                                                           const std::vector<bool>& donatable) {
  Schedule schedule(std::move(graph), donatable, host_.jit, kernels_);
  return std::make_shared<Program>(schedule.plan, schedule.graph.outputs,
                                   bind(schedule, host_, kernels_));
}

// One module, under a comment that lists the steps.
std::string Engine::source(ir::Graph graph, const std::vector<bool>& donatable) {
  const Schedule schedule(std::move(graph), donatable, host_.jit, kernels_);
  const Target target = host_.jit.target();
  Writer writer;
  std::string steps;
  std::map<std::vector<int64_t>, std::string> names;
  std::set<ir::DType> multiplied;
  auto kernel = schedule.kernels.begin();
  for (const Step& step : schedule.steps) {
    const ir::Node& node = schedule.graph.nodes[step.node];
    if (node.prim == ir::Prim::Undefined) continue;
    append(steps, "; ", describe(schedule.graph, step).name);
    if (step.nest) {
      const auto [entry, added] = names.try_emplace(kernel->key(), concat("kernel", names.size()));
      if (added) emit_kernel(writer, *kernel, entry->second, target);
      append(steps, ": @", entry->second);
      ++kernel;
    } else if (node.prim == ir::Prim::Matmul &&
               has_own_matmul(operand_types(schedule.graph, step))) {
      const ir::DType dtype = schedule.graph.type(node.result).dtype;
      if (multiplied.insert(dtype).second) emit_matmul_kernels(writer, dtype, false, target);
    }
    steps += '\n';
  }
  return concat(steps, '\n', writer.module());
}

}  // namespace tarry::cpu
