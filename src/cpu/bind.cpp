#include "cpu/bind.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpu/fusion/shortcut.h"
#include "cpu/launcher.h"
#include "cpu/ops/attention/attention.h"
#include "cpu/ops/conv/convolution.h"
#include "cpu/ops/conv/winograd_transforms.h"
#include "cpu/ops/matmul/matmul.h"
#include "cpu/ops/matmul/streams.h"
#include "cpu/ops/matmul/tiles.h"
#include "cpu/ops/scatter.h"
#include "cpu/ops/transposer.h"
#include "cpu/support/routines.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

constexpr size_t kManyProducts = 6;

using Sweeper = std::function<Sweep(Run&)>;

// Turns the steps of a planned graph into actions, which hold all that they need of it.
class Binder {
 public:
  Binder(const Schedule& schedule, std::span<const runtime::Word> sample, const Host& host,
         KernelCache& kernels)
      : graph_(schedule.graph),
        plan_(schedule.plan),
        sample_(sample),
        host_(host),
        threads_(&host.threads),
        kernels_(kernels) {
    for (const Step& step : schedule.steps) {
      if (graph_.nodes[step.node].prim == Prim::Matmul)
        products_[matrix_of(step)].push_back(step.node);
    }
  }

  // Also gives the actions as sweepers, if they could be part of a wave.
  std::vector<Action> nest(const Node& root, BlockId staging, const Kernel& kernel, Launch launch,
                           Code code, std::vector<Sweeper>& sweepers) const {
    std::vector<Address> addresses;
    addresses.reserve(launch.pointers.size());
    for (const Launch::Pointer& p : launch.pointers) {
      addresses.push_back({p.value == ir::kNoValue ? staging : block(p.value),
                           launch.arguments[p.argument], p.shift_word, p.element_bytes});
    }
    // Sizes that vary are to need no more kernels.
    std::optional<Shortcut> shortcut;
    if (graph_.sizes == ir::Sizes::Fixed) shortcut = Shortcut::find(kernel, launch, sample_);
    Launcher launcher(*threads_, kernel, std::move(launch), std::move(code), std::move(addresses));
    if (shortcut)
      launcher.add_shortcut(kernels_.load({shortcut->kernel})[0], std::move(shortcut->conditions));

    const bool can_sweep = staging < 0 && launcher.can_sweep();
    std::vector<Action> actions;
    const auto add = [&](auto action) {
      if (can_sweep) sweepers.emplace_back([action](Run& run) { return action.sweep(run); });
      actions.emplace_back(std::move(action));
    };
    const ir::Type& type = graph_.type(root.result);
    if (root.prim == Prim::Write && block(root.result) != block(root.operands[0])) {
      add(KeepTheRest{threads_, block(root.operands[0]), block(root.result), type.bytes(),
                      size_of(type.dtype), shifted_region(root)});
    }
    add(std::move(launcher));
    if (staging >= 0) {
      actions.emplace_back([staging, to = block(root.result), region = shifted_region(root),
                            size = size_of(type.dtype)](Run& run) {
        Runs(region.in(run), size).paste(run.addresses[staging], run.addresses[to]);
      });
    }
    return actions;
  }

  // Whether `later` reads a large array that `earlier` stores.
  bool feeds(const Nest& earlier, const Nest& later) const {
    return std::ranges::any_of(earlier.stores, [&](const Store& store) {
      return outgrows_caches(*threads_, graph_.type(store.value).bytes()) &&
             std::ranges::any_of(later.terms, [&](const Term& term) {
               return term.reads_memory() && block(term.value) == block(store.value);
             });
    });
  }

  std::vector<Action> call(const Step& step) const {
    const Node& node = graph_.nodes[step.node];
    std::vector<Action> actions;
    std::vector<Address> operands;
    for (const Located& operand : step.operands) {
      const int size = size_of(graph_.type(operand.value).dtype);
      operands.push_back({block(operand.value), operand.region.offset * size,
                          graph_.word_of(operand.shift), size});
    }
    std::vector<BlockId> adopted;
    for (int i = 0; i < node.result_count; ++i) {
      const BlockId to = block(node.result + i);
      if (const int tied = Graph::tied_operand(node, i); tied >= 0) {
        const BlockId from = std::exchange(operands[tied].block, to);
        if (from != to) actions.push_back(copy(from, to));
      } else if (to >= 0 && plan_.blocks[to].kind == Block::Adopted) {
        adopted.push_back(to);
      }
    }
    if (node.prim == Prim::Check) {
      actions.emplace_back([ok = operands[0]](Run& run) {
        if (*ok.in(run) == std::byte{0}) throw runtime::CheckFailed();
      });
    } else if (node.prim != Prim::Undefined) {
      actions.push_back(invoke(step, std::move(operands), std::move(adopted)));
    }
    return actions;
  }

 private:
  BlockId block(ValueId value) const { return plan_.block_of[value]; }

  ShiftedRegion shifted_region(const Node& write) const {
    return {graph_.region(write), graph_.word_of(Graph::shift(write))};
  }

  Action copy(BlockId from, BlockId to) const {
    return [threads = threads_, from, to, bytes = plan_.blocks[to].bytes](Run& run) {
      copy_bytes(*threads, run.addresses[from], run.addresses[to], bytes);
    };
  }

  void load_for_other_sizes(const Node& node, const std::vector<ArrayType>& operands) const {
    const bool is_matmul = node.prim == Prim::Matmul && has_own_matmul(operands);
    if (is_matmul || has_own_attention(node, operands)) {
      kernels_.routines<Tiles>(operands[0].dtype);
      kernels_.routines<Transposer>(operands[0].dtype);
      kernels_.routines<Streams>(operands[0].dtype);
    } else if (has_own_convolution(node, operands) && operands[0].dtype == ir::DType::F32) {
      kernels_.routines<Tiles>(ir::DType::F32);
      kernels_.routines<WinogradTransforms>(ir::DType::F32);
    }
  }

  Routine prepare(const Step& step) const {
    const Node& node = graph_.nodes[step.node];
    std::vector<ArrayType> operands = operand_types(graph_, step);
    if (graph_.sizes != ir::Sizes::Fixed) load_for_other_sizes(node, operands);
    if (node.prim == Prim::Scatter) return prepare_scatter(node, operands, *threads_);
    if (node.prim == Prim::Matmul && has_own_matmul(operands)) {
      return prepare_matmul(operands, shares_weights(step), kernels_, *threads_);
    }
    if (has_own_convolution(node, operands)) {
      return prepare_convolution(node, operands, graph_.result_types(node), kernels_, *threads_);
    }
    if (has_own_attention(node, operands))
      return prepare_attention(node, operands, graph_.result_types(node), kernels_, *threads_);
    if (node.prim != Prim::Normal)
      return host_.library.prepare(node, std::move(operands), graph_.result_types(node));
    return {[threads = threads_, type = graph_.type(node.result)](const Routine::Frame& frame) {
      const auto word = [&](int i) { return *reinterpret_cast<const int64_t*>(frame.operands[i]); };
      fill_normal(*threads, type.dtype, frame.results[0], type.numel(), word(0), word(1));
    }};
  }

  // The input that a product takes its weights from and the program leaves as it is, or -1.
  int weights_of(const Step& step) const {
    const Prim prim = graph_.nodes[step.node].prim;
    if (prim != Prim::Matmul && prim != Prim::Convolution) return -1;
    const Block& weights = plan_.blocks[block(step.operands[1].value)];
    return weights.kind == Block::Input && weights.donated_at < 0 ? weights.input : -1;
  }

  ValueId matrix_of(const Step& product) const {
    return graph_.strip_aliases(product.operands[1].value);
  }

  // Whether it is one of many products with the same matrix, as in a recurrent layer.
  bool shares_weights(const Step& step) const {
    return graph_.nodes[step.node].prim == Prim::Matmul && step.operands[1].shift == ir::kNoValue &&
           products_.at(matrix_of(step)).size() >= kManyProducts;
  }

  // Weights that cannot be kept from run to run may be kept until their last product.
  std::function<void(Run&)> call_routine(const Step& step) const {
    const ValueId shared = shares_weights(step) ? matrix_of(step) : ir::kNoValue;
    return
        [routine = prepare(step), count = step.operands.size(), input = weights_of(step), shared,
         is_last = shared != ir::kNoValue && products_.at(shared).back() == step.node](Run& run) {
          auto* kept = input < 0 ? nullptr : runtime::Derivatives::of(*run.given.inputs[input]);
          if (kept == nullptr && shared != ir::kNoValue) kept = &run.packed[shared];
          const std::span pointers(run.pointers);
          routine.run({pointers.first(count), pointers.subspan(count), run.results, kept});
          if (is_last) run.packed.erase(shared);
        };
  }

  Action invoke(const Step& step, std::vector<Address> addresses,
                std::vector<BlockId> adopted) const {
    const Node& node = graph_.nodes[step.node];
    std::function<void(Run&)> body;
    if (node.prim == Prim::HostCall) {
      body = [op = std::static_pointer_cast<const runtime::HostOp>(node.callee),
              origin = node.origin, word = node.attrs[0]](Run& run) {
        run.given.call(*op, origin, run.pointers, word, run.results);
      };
    } else {
      if (adopted.empty()) addresses.push_back({block(node.result)});
      body = call_routine(step);
    }
    return [body = std::move(body), addresses = std::move(addresses),
            adopted = std::move(adopted)](Run& run) {
      run.pointers.clear();
      for (const Address& address : addresses) run.pointers.push_back(address.in(run));
      run.results.resize(adopted.size());
      body(run);
      for (size_t i = 0; i < adopted.size(); ++i) run.adopt(adopted[i], std::move(run.results[i]));
    };
  }

  const Graph& graph_;
  const MemoryPlan& plan_;
  std::span<const runtime::Word> sample_;
  const Host& host_;
  const Threads* threads_;
  KernelCache& kernels_;
  std::map<ValueId, std::vector<int>> products_;  // the nodes that multiply by each value
};

// The first of the steps does the work of all.
void join_in_wave(const Threads& threads, std::span<Program::Step> steps,
                  std::span<std::vector<Sweeper>> sweepers) {
  std::vector<Sweeper> all;
  std::vector<int> origins;
  for (size_t s = 0; s < steps.size(); ++s) {
    std::ranges::move(sweepers[s], std::back_inserter(all));
    std::ranges::copy(steps[s].info.origins, std::back_inserter(origins));
    steps[s].actions.clear();
  }
  steps[0].info = {concat(steps[0].info.name, " and ", steps.size() - 1, " more"), origins};
  steps[0].actions.emplace_back([threads = &threads, all = std::move(all)](Run& run) {
    std::vector<Sweep> sweeps;
    for (const Sweeper& sweeper : all) sweeps.push_back(sweeper(run));
    run_in_waves(*threads, sweeps);
  });
}

}  // namespace

std::vector<Program::Step> bind(Schedule& schedule, std::span<const runtime::Word> sample,
                                const Host& host, KernelCache& kernels) {
  std::vector<Code> codes = kernels.load(schedule.kernels);
  kernels.load(schedule.spares);
  const Binder binder(schedule, sample, host, kernels);
  const std::vector<Step>& steps = schedule.steps;
  std::vector<Program::Step> bound;
  bound.reserve(steps.size());
  std::vector<std::vector<Sweeper>> sweepers(steps.size());
  for (size_t s = 0, k = 0; s < steps.size(); ++s) {
    bound.push_back({describe(schedule.graph, steps[s])});
    if (!steps[s].nest) {
      bound.back().actions = binder.call(steps[s]);
      continue;
    }
    bound.back().actions = binder.nest(
        schedule.graph.nodes[steps[s].node], schedule.plan.staging[s], schedule.kernels[k],
        std::move(schedule.launches[k]), std::move(codes[k]), sweepers[s]);
    ++k;
  }

  const auto continues = [&](size_t s) {
    return s < steps.size() && !sweepers[s - 1].empty() && !sweepers[s].empty() &&
           binder.feeds(steps[s - 1].nest.value(), steps[s].nest.value());
  };
  for (size_t first = 0, end = 1; first < steps.size(); first = end++) {
    while (continues(end)) ++end;
    if (const size_t count = end - first; count > 1) {
      join_in_wave(host.threads, std::span(bound).subspan(first, count),
                   std::span(sweepers).subspan(first, count));
    }
  }
  return bound;
}

}  // namespace tarry::cpu
