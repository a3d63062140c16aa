#include "cpu/engine.h"

#include <map>

#include "cpu/bind.h"
#include "cpu/codegen/emit.h"
#include "cpu/link.h"
#include "cpu/program.h"
#include "cpu/step_passes.h"
#include "cpu/steps/grouping.h"
#include "cpu/steps/inspect.h"

namespace tarry::cpu {
namespace {

StepList steps_of(Schedule& schedule, std::span<const runtime::RuntimeScalar> sample,
                  const Threads& threads) {
  StepList list = cpu::bind(schedule, sample, threads);
  fuse_steps(list, schedule);
  form_wavefronts(list.steps, schedule.plan.allocations, threads);
  verify_after("form_wavefronts", [&] { verify(list, schedule.plan.allocations); });
  return list;
}

}  // namespace

std::shared_ptr<const runtime::Executable> Engine::compile(
    ir::Graph graph, const std::vector<bool>& donatable,
    std::span<const runtime::RuntimeScalar> sample) {
  ir::Graph source = graph.sizes == ir::Sizes::Varying ? graph : ir::Graph();
  Schedule schedule(std::move(graph), donatable, host_.jit.target(), &kernels_);
  StepList list = steps_of(schedule, sample, host_.threads);
  Linked code{kernels_.load(list.kernels),
              prepare_routines(list.routines, schedule.graph.sizes != ir::Sizes::Fixed,
                               host_.threads, &host_.library, kernels_)};
  kernels_.load(schedule.for_other_sizes);
  // If a varying size is tiny in a later call, that graph unrolls none of its extents, which takes
  // other kernels. They are compiled now as well.
  if (schedule.graph.sizes == ir::Sizes::Varying && !schedule.for_other_sizes.empty()) {
    source.sizes = ir::Sizes::VaryingAndTiny;
    kernels_.load(
        Schedule(std::move(source), donatable, host_.jit.target(), &kernels_).for_other_sizes);
  }
  return std::make_shared<Program>(schedule.plan.allocations, schedule.plan.arena_bytes,
                                   schedule.outputs(), std::move(list.steps), std::move(code),
                                   host_.threads);
}

std::string Engine::steps(ir::Graph graph, const std::vector<bool>& donatable) {
  Schedule schedule(std::move(graph), donatable, host_.jit.target(), &kernels_);
  return to_string(steps_of(schedule, {}, host_.threads), schedule.plan);
}

// The text is one LLVM module, after a comment that lists the steps.
std::string Engine::source(ir::Graph graph, const std::vector<bool>& donatable) {
  const Schedule schedule(std::move(graph), donatable, host_.jit.target(), &kernels_);
  const Target target = host_.jit.target();
  Writer writer;
  std::string steps;
  std::map<std::vector<int64_t>, std::string> names;

  auto kernel = schedule.kernels.begin();
  for (const ScheduledStep& step : schedule.steps) {
    const ir::Node& node = schedule.graph.nodes[step.node];
    if (node.prim == ir::Prim::Undefined) continue;
    append(steps, "; ", describe(schedule.graph, step).name);
    if (step.nest) {
      const auto [entry, added] = names.try_emplace(kernel->key(), concat("kernel", names.size()));
      if (added) emit_kernel(writer, *kernel, entry->second, target);
      append(steps, ": @", entry->second);
      ++kernel;
    }
    steps += '\n';
  }
  return concat(steps, '\n', writer.module());
}

}  // namespace tarry::cpu
