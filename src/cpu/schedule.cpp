#include "cpu/schedule.h"

#include <algorithm>

#include "cpu/fusion/loop_order.h"
#include "cpu/passes/half_precision.h"
#include "cpu/passes/layouts.h"
#include "cpu/passes/recurrences.h"
#include "cpu/passes/reductions.h"
#include "cpu/passes/tiny_products.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

constexpr size_t kNamedPrims = 4;

// In vector instructions: some microseconds, of which a kernel from LLVM costs a thousand.
constexpr int64_t kSmallNest = 20'000;

// A small nest makes do with a kernel that other extents have already paid for. So does any nest
// whose sizes vary, which the first time also orders the kernels that suit it when it is large.
std::pair<Kernel, Launch> choose_kernel(const ir::Graph& graph, const Nest& nest, bool staged,
                                        const Target& target, KernelCache& known,
                                        std::vector<Kernel>& for_other_sizes) {
  const auto make = [&](KernelOptions how) {
    return make_kernel(graph, nest, staged, target, how);
  };
  auto best = make_kernel(graph, nest, staged, target);
  if (graph.sizes != ir::Sizes::Fixed) {
    auto general = make({kBestIfLong, true, false});
    const bool is_new = !known.has(general.first);
    if (!is_new && known.has(best.first)) return best;
    auto usual = make({kBestIfLong, true, true});
    if (!is_new) return known.has(usual.first) ? std::move(usual) : std::move(general);
    for_other_sizes.push_back(std::move(general.first));
    for_other_sizes.push_back(std::move(usual.first));
    return best;
  }
  if (best.second.work > kSmallNest || known.has(best.first)) return best;
  for (int loop = 0; loop < best.first.axes; ++loop) {
    for (const bool wide : {false, true}) {
      auto other = make({loop, wide});
      if (known.has(other.first)) return other;
    }
  }
  return best;
}

ir::Graph tailored(ir::Graph graph, const Target& target) {
  graph = loop_tiny_products(join_products(std::move(graph)));
  graph = carry_channels_last(widen_products(std::move(graph), target));
  return reshape_reductions(std::move(graph));
}

int prominence(ir::Prim prim) {
  return info(prim).family == ir::Family::Reduction ? 10 : info(prim).cost;
}

}  // namespace

Schedule::Schedule(ir::Graph source, const std::vector<bool>& donatable, Jit& jit,
                   KernelCache& known)
    : graph(tailored(std::move(source), jit.target())),
      steps(fuse(graph)),
      plan(plan_memory(graph, steps, donatable)) {
  kernels.reserve(steps.size());
  launches.reserve(steps.size());
  for (size_t s = 0; s < steps.size(); ++s) {
    if (!steps[s].nest) continue;
    auto [kernel, launch] = choose_kernel(graph, *steps[s].nest, plan.staging[s] >= 0, jit.target(),
                                          known, for_other_sizes);
    kernels.push_back(std::move(kernel));
    launches.push_back(std::move(launch));
  }
}

runtime::StepInfo describe(const ir::Graph& graph, const Step& step) {
  const ir::Node& root = graph.nodes[step.node];
  runtime::StepInfo described{root.callee ? root.callee->name() : std::string(info(root.prim).name),
                              {root.origin}};
  if (step.nest) {
    std::vector<ir::Prim> prims;
    for (const Term& term : step.nest->terms) {
      const ir::Node& node = graph.producer(term.value);
      if (term.kind == Term::Gather) prims.push_back(ir::Prim::Gather);
      // Scalars are shared among ops, and cost nothing.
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

std::vector<ArrayType> operand_types(const ir::Graph& graph, const Step& step) {
  std::vector<ArrayType> types;
  for (const StridedOperand& operand : step.operands) {
    types.push_back(
        {graph.type(operand.value).dtype, operand.region.shape, operand.region.strides});
  }
  return types;
}

}  // namespace tarry::cpu
