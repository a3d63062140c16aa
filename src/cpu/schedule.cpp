#include "cpu/schedule.h"

#include <algorithm>

#include "cpu/fusion/loop_order.h"
#include "cpu/fusion/matmul_steps.h"
#include "cpu/passes/passes.h"
#include "ir/passes.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

// A nest's name lists this many primitives at most. Reductions rank as if they had this cost.
constexpr size_t kNamedPrims = 4;
constexpr int kReductionProminence = 10;

// In vector instructions. Such a nest runs in microseconds, and compiling takes a thousand times as
// long, so it is not worth a kernel of its own.
constexpr int64_t kSmallNest = 20'000;

using KernelAndLaunch = std::pair<Kernel, Launch>;

// Gives the best kernel for the nest, or for a small nest any that is compiled already.
KernelAndLaunch choose_for_fixed_sizes(const ir::Graph& graph, const Nest& nest, bool staged,
                                       const Target& target, KernelCache* known) {
  KernelAndLaunch best = make_kernel(graph, nest, staged, target);
  if (known == nullptr || best.second.work > kSmallNest || known->has(best.first)) return best;
  for (int loop = 0; loop < best.first.axes; ++loop) {
    for (const bool wide : {false, true}) {
      KernelAndLaunch other = make_kernel(graph, nest, staged, target, KernelOptions{loop, wide});
      if (known->has(other.first)) return other;
    }
  }
  return best;
}

// The first time that a nest is seen, it gets its best kernel, and two that suit long axes are
// compiled as well: one with scratch, and one without that works at any size. After that it gets
// the best of those that are compiled.
KernelAndLaunch choose_for_varying_sizes(const ir::Graph& graph, const Nest& nest, bool staged,
                                         const Target& target, KernelCache& known,
                                         std::vector<Kernel>& for_other_sizes) {
  const auto for_long_axes = [&](bool scratch) {
    return make_kernel(graph, nest, staged, target, KernelOptions{kBestIfLong, true, scratch});
  };
  KernelAndLaunch best = make_kernel(graph, nest, staged, target);
  KernelAndLaunch general = for_long_axes(false);
  if (!known.has(general.first)) {
    for_other_sizes.push_back(std::move(general.first));
    for_other_sizes.push_back(for_long_axes(true).first);
    return best;
  }
  if (known.has(best.first)) return best;
  KernelAndLaunch with_scratch = for_long_axes(true);
  return known.has(with_scratch.first) ? std::move(with_scratch) : std::move(general);
}

using GraphPass = ir::Graph (*)(ir::Graph, const Target&);

template <ir::Graph (*kPass)(ir::Graph)>
ir::Graph on_any_target(ir::Graph graph, const Target&) {
  return kPass(std::move(graph));
}

constexpr std::array<std::pair<std::string_view, GraphPass>, 9> kPasses{{
    {"find_quantized_matmuls", on_any_target<find_quantized_matmuls>},
    {"join_matmuls", on_any_target<join_matmuls>},
    {"loop_tiny_matmuls", on_any_target<loop_tiny_matmuls>},
    {"adapt_half_matmuls", adapt_half_matmuls},
    {"carry_channels_last", on_any_target<carry_channels_last>},
    {"accumulate_in_place", on_any_target<accumulate_in_place>},
    {"fuse_scatters", on_any_target<fuse_scatters>},
    {"share_repeated_heads", on_any_target<share_repeated_heads>},
    {"reshape_reductions", on_any_target<reshape_reductions>},
}};

ir::Graph run_passes(ir::Graph graph, const Target& target) {
  for (const auto& [name, pass] : kPasses) {
    graph = pass(std::move(graph), target);
    verify_after(name, [&] { ir::verify(graph); });
  }
  return graph;
}

int prominence(ir::Prim prim) {
  return info(prim).family == ir::Family::Reduction ? kReductionProminence : info(prim).cost;
}

}  // namespace

void verify_after(std::string_view pass, const std::function<void()>& verify) {
  try {
    if (verifies_passes) verify();
  } catch (const InternalError& error) {
    throw std::logic_error(concat(error.what(), ", after the pass ", pass));
  }
}

Schedule::Schedule(ir::Graph source, const std::vector<bool>& donatable, const Target& target,
                   KernelCache* known)
    : graph(run_passes(std::move(source), target)),
      steps(arrange_around_matmuls(graph, fuse(graph))),
      plan(plan_memory(graph, steps, donatable)) {
  kernels.reserve(steps.size());
  launches.reserve(steps.size());
  for (size_t s = 0; s < steps.size(); ++s) {
    if (!steps[s].nest) continue;
    const Nest& nest = *steps[s].nest;
    const bool staged = plan.staging[s] >= 0;
    auto [kernel, launch] =
        graph.sizes == ir::Sizes::Fixed
            ? choose_for_fixed_sizes(graph, nest, staged, target, known)
            : choose_for_varying_sizes(graph, nest, staged, target, *known, for_other_sizes);
    kernels.push_back(std::move(kernel));
    launches.push_back(std::move(launch));
  }
}

std::vector<AllocationId> Schedule::outputs() const {
  std::vector<AllocationId> homes;
  for (const ir::ValueId output : graph.outputs) homes.push_back(plan.allocation_of[output]);
  return homes;
}

runtime::StepInfo describe(const ir::Graph& graph, const ScheduledStep& step) {
  const ir::Node& root = graph.nodes[step.node];
  runtime::StepInfo described{root.callee ? root.callee->name() : std::string(info(root.prim).name),
                              {root.origin}};
  if (step.nest) {
    std::vector<ir::Prim> prims;
    for (const Term& term : step.nest->terms) {
      const ir::Node& node = graph.producer(term.value);
      if (term.kind == Term::Gather) prims.push_back(ir::Prim::Gather);
      // Scalars are left out: they cost nothing, and many ops share them.
      if (term.kind != Term::Compute || graph.type(term.value).rank() == 0) continue;
      prims.push_back(node.prim);
      described.origins.push_back(node.origin);
    }
    std::ranges::sort(prims, {}, [](ir::Prim prim) { return std::pair(-prominence(prim), prim); });
    prims.erase(std::unique(prims.begin(), prims.end()), prims.end());
    std::vector<std::string_view> names;
    for (ir::Prim prim : prims) names.push_back(info(prim).name);
    names.resize(std::min(names.size(), kNamedPrims));
    if (names.empty())
      names.push_back(root.family() == ir::Family::Movement ? "copy" : info(root.prim).name);
    described.name = concat("fused(", join(names, ", "), ')');
  }
  std::ranges::sort(described.origins);
  described.origins.erase(std::unique(described.origins.begin(), described.origins.end()),
                          described.origins.end());
  std::erase(described.origins, -1);
  return described;
}

std::vector<ArrayType> operand_types(const ir::Graph& graph, const ScheduledStep& step) {
  std::vector<ArrayType> types;
  for (const StridedOperand& operand : step.operands) {
    types.push_back(
        {graph.type(operand.value).dtype, operand.region.shape, operand.region.strides});
  }
  return types;
}

}  // namespace tarry::cpu
