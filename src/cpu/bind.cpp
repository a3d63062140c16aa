#include "cpu/bind.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpu/fusion/specialisation.h"
#include "cpu/launcher.h"
#include "cpu/ops/attention/attention.h"
#include "cpu/ops/conv/convolution.h"
#include "cpu/ops/cumsum.h"
#include "cpu/ops/gemm/matmul.h"
#include "cpu/ops/scatter.h"
#include "cpu/static_caches.h"
#include "cpu/support/draws.h"
#include "cpu/support/routines.h"
#include "cpu/weights.h"
#include "ir/library.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// A matrix that this many products of one program share is packed once for them all. The first few
// still pack their own (see PackedWeights), so fewer would gain little.
constexpr size_t kManyProducts = 6;
// The library may copy each array into its own layout, and widen 16-bit floats as it does.
constexpr int64_t kLibraryCopies = 4;

// Gives an action in the form that a wavefront needs, once its addresses are known.
using RowLoopMaker = std::function<RowLoop(Run&)>;
using SharedRoutine = std::shared_ptr<const Routine>;

bool is_matmul(const Node& node) {
  return node.prim == Prim::Matmul || node.prim == Prim::QuantizedMatmul;
}

// What else runs inside a product's step: see product_steps.h.
struct Companions {
  std::vector<Action> preparation;
  std::optional<Launcher> epilogue;
  bool has_siblings = false;
};

// An upper estimate, since the library does not say.
int64_t library_scratch_bytes(const Node& node, const std::vector<ArrayType>& operands,
                              const std::vector<ir::Type>& results) {
  int64_t bytes = 0;
  for (const ArrayType& x : operands)
    bytes +=
        std::min(ir::product(x.shape), ir::Strided{x.shape, x.strides}.span()) * size_of(x.dtype);
  for (const ir::Type& type : results) bytes += type.bytes();
  if (node.prim != Prim::Convolution && node.prim != Prim::ConvolutionBackward)
    return kLibraryCopies * bytes;
  // Its fallback for convolutions (im2col) copies the image once for each tap.
  const ir::Dims& weights = operands[node.prim == Prim::Convolution ? 1 : 2].shape;
  return (kLibraryCopies + ir::product({weights.begin() + 2, weights.end()})) * bytes;
}

// Turns the steps of a schedule into actions, which copy all that they need of it.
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
      const Node& node = graph_.nodes[step.node];
      if (is_matmul(node)) products_[matrix_of(step)].push_back(step.node);
      if (node.prim == Prim::Scatter) scatters_[node.result] = &step;
      if (node.prim != Prim::Attention || step.operands.size() < 4) continue;
      for (const StridedOperand& operand : std::span(step.operands).subspan(1, 2)) {
        const auto scatter = scatters_.find(graph_.strip_aliases(operand.value));
        if (scatter == scatters_.end() ||
            graph_.type(scatter->first).dtype != graph_.type(operand.value).dtype) {
          continue;
        }
        if (const auto cache = StaticCache::updated_by(graph_, plan_, *scatter->second))
          caches_.emplace(scatter->first, *cache);
      }
    }
  }

  // Returns the same actions as row loops, or none if they cannot be part of a wavefront.
  std::vector<RowLoopMaker> bind_nest(const Node& root, size_t position, const Kernel& kernel,
                                      Launch launch, Code code, Program::Step& bound) const {
    const AllocationId staging = plan_.staging[position];
    Launcher launcher = make_launcher(staging, kernel, std::move(launch), std::move(code));
    const bool can_join =
        staging < 0 && !plan_.is_undoable[position] && launcher.can_join_wavefront();
    std::vector<RowLoopMaker> row_loops;
    const auto add = [&](auto action) {
      if (can_join) row_loops.emplace_back([action](Run& run) { return action.row_loop(run); });
      bound.actions.emplace_back(std::move(action));
    };
    const ir::Type& type = graph_.type(root.result);
    const AllocationId result = allocation(root.result);
    if (root.prim == Prim::Write && result != allocation(root.operands[0])) {
      add(CopyUnwritten{threads_, allocation(root.operands[0]), result, type.bytes(),
                        size_of(type.dtype), shifted_region(root)});
    }
    if (plan_.is_undoable[position]) {
      bound.actions.emplace_back(
          [result, region = shifted_region(root), size = size_of(type.dtype)](Run& run) {
            ByteRanges(region.in(run), size).save(run.addresses[result], run.undo);
          });
    }
    add(std::move(launcher));
    if (staging >= 0) {
      bound.actions.emplace_back(
          [staging, result, region = shifted_region(root), size = size_of(type.dtype)](Run& run) {
            ByteRanges(region.in(run), size).paste(run.addresses[staging], run.addresses[result]);
          });
    }
    return row_loops;
  }

  // For a step that has no nest: a routine, a host call or a check.
  void bind_call(const Step& step, bool is_undoable, Companions companions, Program::Step& bound) {
    const Node& node = graph_.nodes[step.node];
    std::vector<Address> addresses;
    for (const StridedOperand& operand : step.operands) {
      const int size = size_of(graph_.type(operand.value).dtype);
      addresses.push_back({allocation(operand.value), operand.region.offset * size,
                           graph_.word_of(operand.shift), size});
    }
    std::vector<AllocationId> dynamic;
    for (int i = 0; i < node.result_count; ++i) {
      const AllocationId result = allocation(node.result + i);
      if (const int tied = Graph::tied_operand(node, i); tied >= 0) {
        // The call updates this operand in place, so it gets the result's memory instead.
        const AllocationId operand = std::exchange(addresses[tied].allocation, result);
        if (operand != result) bound.actions.push_back(copy(operand, result));
        if (is_undoable && node.prim == Prim::HostCall &&
            plan_.allocations[result].is_updated_early)
          bound.actions.push_back(save_operand(node, tied, result));
      } else if (result >= 0 && plan_.allocations[result].kind == Allocation::Dynamic) {
        dynamic.push_back(result);
      }
    }
    if (node.prim == Prim::Check) {
      bound.actions.emplace_back([ok = addresses[0]](Run& run) {
        if (*ok.in(run) == std::byte{0}) throw runtime::CheckFailed();
      });
    } else if (node.prim == Prim::HostCall) {
      if (!node.can_fail())
        bound.scratch_bytes =
            library_scratch_bytes(node, operand_types(graph_, step), graph_.result_types(node));
      bound.actions.push_back(framed(call_host(node), std::move(addresses), std::move(dynamic)));
    } else if (node.prim != Prim::Undefined) {
      SharedRoutine routine = shared_routine(step, [&] { return prepare_routine(step); });
      bound.scratch_bytes = routine->scratch_bytes;
      if (const auto cache = caches_.find(node.result); cache != caches_.end())
        bound.actions.emplace_back([cache = cache->second](Run& run) { cache.check_update(run); });
      if (dynamic.empty()) addresses.push_back({allocation(node.result)});
      for (AllocationId id :
           routine->is_given_results ? std::exchange(dynamic, {}) : std::vector<AllocationId>()) {
        addresses.push_back({id});
        bound.actions.emplace_back([id, bytes = plan_.allocations[id].bytes](Run& run) {
          run.adopt(id, runtime::allocate(bytes));
        });
      }
      Action call = weight_count(node) == 0
                        ? call_routine(step, std::move(routine), is_undoable)
                        : call_product(step, std::move(routine), addresses, std::move(companions));
      bound.actions.push_back(framed(std::move(call), std::move(addresses), std::move(dynamic)));
    }
  }

  // A library routine allocates its result, so the epilogue would not know where to find it.
  bool can_have_epilogue(const Step& product) const {
    const Node& node = graph_.nodes[product.node];
    return is_matmul(node) || has_own_convolution(node, operand_types(graph_, product));
  }

  // Whether `later` reads an array that `earlier` stores, and that is too large for the caches.
  bool feeds(const Nest& earlier, const Nest& later) const {
    return std::ranges::any_of(earlier.stores, [&](const Store& store) {
      return outgrows_caches(*threads_, graph_.type(store.value).bytes()) &&
             std::ranges::any_of(later.terms, [&](const Term& term) {
               return term.reads_memory() && allocation(term.value) == allocation(store.value);
             });
    });
  }

 private:
  AllocationId allocation(ValueId value) const { return plan_.allocation_of[value]; }

  ShiftedRegion shifted_region(const Node& write) const {
    return {graph_.region(write), graph_.word_of(Graph::shift(write))};
  }

  Launcher make_launcher(AllocationId staging, const Kernel& kernel, Launch launch,
                         Code code) const {
    std::vector<Address> addresses;
    addresses.reserve(launch.pointers.size());
    for (const Launch::Pointer& p : launch.pointers) {
      addresses.push_back({p.value == ir::kNoValue ? staging : allocation(p.value),
                           launch.arguments[p.argument], p.shift_word, p.element_bytes});
    }
    // Whether a nest is specialised depends on its size, and sizes that vary must not compile.
    std::optional<Specialisation> special;
    if (graph_.sizes == ir::Sizes::Fixed) special = Specialisation::find(kernel, launch, sample_);
    Launcher launcher(*threads_, kernel, std::move(launch), std::move(code), std::move(addresses));
    if (special)
      launcher.specialise(kernels_.load({special->kernel})[0], std::move(special->guards));
    return launcher;
  }

  Action copy(AllocationId from, AllocationId to) const {
    return [threads = threads_, from, to, bytes = plan_.allocations[to].bytes](Run& run) {
      copy_bytes(*threads, run.addresses[from], run.addresses[to], bytes);
    };
  }

  // A model's layers have the same routines. Sharing them saves preparing each, and keeps them in
  // the cache while the weights stream through it.
  template <class Prepare>
  SharedRoutine shared_routine(const Step& step, const Prepare& prepare) {
    const Node& node = graph_.nodes[step.node];
    std::vector<int64_t> key{static_cast<int64_t>(node.prim)};
    const auto add = [&](ir::DType dtype, const ir::Dims& numbers) {
      key.insert(key.end(), {static_cast<int64_t>(dtype), std::ssize(numbers)});
      key.insert(key.end(), numbers.begin(), numbers.end());
    };
    add(ir::DType::Token, node.attrs);
    for (const StridedOperand& operand : step.operands) {
      add(graph_.type(operand.value).dtype, operand.region.shape);
      add(ir::DType::Token, operand.region.strides);
    }
    for (const ir::Type& type : graph_.result_types(node)) add(type.dtype, type.shape);
    SharedRoutine& known = routines_[std::move(key)];
    if (!known) known = std::make_shared<const Routine>(prepare());
    return known;
  }

  Routine prepare_routine(const Step& step) const {
    const Node& node = graph_.nodes[step.node];
    const std::vector<ArrayType> operands = operand_types(graph_, step);
    const std::vector<ir::Type> results = graph_.result_types(node);
    if (node.prim == Prim::Scatter || node.prim == Prim::ScatterInto)
      return prepare_scatter(node, operands, *threads_);
    if (has_own_cumsum(node, operands)) return prepare_cumsum(node, operands[0], *threads_);
    if (node.prim == Prim::Normal) return prepare_normal(results[0]);
    if (node.prim == Prim::QuantizedMatmul ||
        (node.prim == Prim::Matmul && has_own_matmul(operands, kernels_.target())))
      return prepare_matmul(node, operands, results[0], kernels_, *threads_);
    if (has_own_convolution(node, operands))
      return prepare_convolution(node, operands, results, graph_.sizes != ir::Sizes::Fixed,
                                 kernels_, *threads_);
    if (has_own_attention(node, operands))
      return prepare_attention(node, operands, results, kernels_, *threads_);
    Routine routine = host_.library.prepare(node, operands, results);
    return {[call = std::move(routine.run)](const Routine::Frame& frame) {
              if (frame.weights != nullptr) frame.weights->load();
              call(frame);
            },
            library_scratch_bytes(node, operands, results)};
  }

  Routine prepare_normal(const ir::Type& type) const {
    return {[threads = threads_, type](const Routine::Frame& frame) {
      const auto word = [&](int i) { return *reinterpret_cast<const int64_t*>(frame.operands[i]); };
      fill_normal(*threads, type.dtype, frame.results[0], type.numel(), word(0), word(1));
    }};
  }

  ValueId matrix_of(const Step& product) const {
    return graph_.strip_aliases(product.operands[1].value);
  }

  // Whether it is one of many products with the same right-hand matrix, as in a recurrent layer.
  bool shares_matrix(const Step& step) const {
    return is_matmul(graph_.nodes[step.node]) && step.operands[1].shift == ir::kNoValue &&
           products_.at(matrix_of(step)).size() >= kManyProducts;
  }

  Action call_routine(const Step& step, SharedRoutine routine, bool is_undoable) const {
    std::vector<StaticCache> caches;
    for (size_t i = 1; i < 3 && graph_.nodes[step.node].prim == Prim::Attention; ++i) {
      const auto cache = caches_.find(graph_.strip_aliases(step.operands[i].value));
      if (cache != caches_.end()) caches.push_back(cache->second);
    }
    return [routine = std::move(routine), operands = step.operands.size(), caches,
            is_undoable](Run& run) {
      const std::span pointers(run.pointers);
      Routine::Frame frame{pointers.first(operands), pointers.subspan(operands), run.results};
      frame.keys_are_finite =
          caches.size() == 2 && caches[0].is_finite(run) && caches[1].is_finite(run);
      if (is_undoable) frame.undo = &run.undo;
      routine->run(frame);
    };
  }

  Action call_product(const Step& step, SharedRoutine routine, std::span<const Address> addresses,
                      Companions companions) {
    WeightSources sources(graph_, plan_, step, addresses);
    sources.preparation = std::move(companions.preparation);
    // Products that share integers need not share their scales.
    if (shares_matrix(step) && sources.operands.size() == 1) sources.shared = matrix_of(step);
    const bool is_last =
        sources.shared != ir::kNoValue && products_.at(sources.shared).back() == step.node;
    return [routine = std::move(routine), operands = step.operands.size(),
            sources = std::move(sources), nest = std::move(companions.epilogue),
            has_siblings = companions.has_siblings, is_last](Run& run) {
      RunWeights weights(sources, run);
      std::optional<LaunchedEpilogue> epilogue;
      if (nest) epilogue.emplace(*nest, run);
      const std::span pointers(run.pointers);
      routine->run({pointers.first(operands), pointers.subspan(operands), run.results, &weights,
                    epilogue ? &*epilogue : nullptr, has_siblings ? &run.siblings : nullptr});
      if (nest && !epilogue->has_run()) (*nest)(run);
      if (is_last) run.packed.erase(sources.shared);
    };
  }

  static Action save_operand(const Node& call, int operand, AllocationId home) {
    return [callee = call.callee, word = call.attrs[0] + operand, operand, home](Run& run) {
      ByteRanges(callee->bytes_of(operand, run.words[word]).value(), 1)
          .save(run.addresses[home], run.undo);
    };
  }

  static Action call_host(const Node& node) {
    return [op = std::static_pointer_cast<const runtime::HostOp>(node.callee), origin = node.origin,
            first_word = node.attrs[0]](Run& run) {
      run.given.call(*op, origin, run.pointers, first_word, run.results);
    };
  }

  // Surrounds a call: puts its addresses in `run.pointers`, and afterwards takes over the buffers
  // that it leaves in `run.results`.
  static Action framed(Action call, std::vector<Address> addresses,
                       std::vector<AllocationId> dynamic) {
    return [call = std::move(call), addresses = std::move(addresses),
            dynamic = std::move(dynamic)](Run& run) {
      run.pointers.clear();
      for (const Address& address : addresses) run.pointers.push_back(address.in(run));
      run.results.resize(dynamic.size());
      call(run);
      for (size_t i = 0; i < dynamic.size(); ++i) run.adopt(dynamic[i], std::move(run.results[i]));
    };
  }

  const Graph& graph_;
  const MemoryPlan& plan_;
  std::span<const runtime::Word> sample_;
  const Host& host_;
  const Threads* threads_;
  KernelCache& kernels_;
  std::map<ValueId, std::vector<int>> products_;  // by right-hand matrix: the nodes that use it
  std::map<ValueId, const Step*> scatters_;       // these two go by result
  std::map<ValueId, StaticCache> caches_;
  std::map<std::vector<int64_t>, SharedRoutine> routines_;
};

// Makes one step answer for another, which is left with nothing to do. Returns its actions.
std::vector<Action> absorb(Program::Step& into, Program::Step& from) {
  std::ranges::copy(from.info.origins, std::back_inserter(into.info.origins));
  std::ranges::copy(std::exchange(from.donated, {}), std::back_inserter(into.donated));
  return std::exchange(from.actions, {});
}

// The first of the steps gets one action that does the work of all, and the rest get none. It also
// answers for the inputs that any of them overwrites.
void join_in_wavefront(const Threads& threads, std::span<Program::Step> steps,
                       std::span<std::vector<RowLoopMaker>> row_loops) {
  std::vector<RowLoopMaker> all;
  for (size_t s = 0; s < steps.size(); ++s) {
    std::ranges::move(row_loops[s], std::back_inserter(all));
    if (s > 0) absorb(steps[0], steps[s]);
  }
  append(steps[0].info.name, " and ", steps.size() - 1, " more");
  steps[0].actions.clear();
  steps[0].actions.emplace_back([threads = &threads, all = std::move(all)](Run& run) {
    std::vector<RowLoop> loops;
    for (const RowLoopMaker& make_loop : all) loops.push_back(make_loop(run));
    run_wavefronts(*threads, loops);
  });
}

}  // namespace

std::vector<Program::Step> bind(Schedule& schedule, std::span<const runtime::Word> sample,
                                const Host& host, KernelCache& kernels) {
  std::vector<Code> codes = kernels.load(schedule.kernels);
  kernels.load(schedule.for_other_sizes);
  Binder binder(schedule, sample, host, kernels);
  const std::vector<Step>& steps = schedule.steps;
  std::vector<Program::Step> bound(steps.size());
  std::vector<std::vector<RowLoopMaker>> row_loops(steps.size());
  for (size_t s = 0, k = 0; s < steps.size(); ++s) {
    bound[s].info = describe(schedule.graph, steps[s]);
    if (!steps[s].nest) continue;
    row_loops[s] = binder.bind_nest(schedule.graph.nodes[steps[s].node], s, schedule.kernels[k],
                                    std::move(schedule.launches[k]), std::move(codes[k]), bound[s]);
    ++k;
  }
  for (AllocationId id = 0; id < std::ssize(schedule.plan.allocations); ++id) {
    if (const int s = schedule.plan.allocations[id].donated_at; s >= 0)
      bound[s].donated.push_back(id);
  }
  size_t eldest = 0;  // of the siblings that are being bound
  bool follows_sibling = false;
  for (size_t s = 0; s < steps.size(); ++s) {
    if (steps[s].nest) continue;
    const bool precedes_sibling = has_next_sibling(schedule.graph, steps, s);
    Companions companions{.has_siblings = follows_sibling || precedes_sibling};
    for (size_t i = s - steps[s].preparing_steps; i < s; ++i) {
      std::ranges::move(absorb(bound[s], bound[i]), std::back_inserter(companions.preparation));
      row_loops[i].clear();
    }
    if (s + 1 < steps.size() && is_epilogue(steps[s + 1]) && binder.can_have_epilogue(steps[s])) {
      const Launcher& nest = *bound[s + 1].actions.front().target<Launcher>();
      if (nest.runs_on_blocks()) {
        companions.epilogue = nest;
        append(bound[s].info.name, " and ", bound[s + 1].info.name);
        absorb(bound[s], bound[s + 1]);
        row_loops[s + 1].clear();
      }
    }
    binder.bind_call(steps[s], schedule.plan.is_undoable[s], std::move(companions), bound[s]);
    if (!follows_sibling) eldest = s;
    if (follows_sibling) {
      std::ranges::move(absorb(bound[eldest], bound[s]), std::back_inserter(bound[eldest].actions));
      bound[eldest].scratch_bytes += bound[s].scratch_bytes;
    }
    if (follows_sibling && !precedes_sibling) {
      append(bound[eldest].info.name, " and its siblings");
      bound[eldest].actions.emplace_back(
          [threads = &host.threads](Run& run) { run.siblings.finish(*threads); });
    }
    follows_sibling = precedes_sibling;
  }

  const auto continues_wavefront = [&](size_t s) {
    return s < steps.size() && !row_loops[s - 1].empty() && !row_loops[s].empty() &&
           binder.feeds(steps[s - 1].nest.value(), steps[s].nest.value());
  };
  for (size_t first = 0, end = 1; first < steps.size(); first = end++) {
    while (continues_wavefront(end)) ++end;
    if (const size_t count = end - first; count > 1) {
      join_in_wavefront(host.threads, std::span(bound).subspan(first, count),
                        std::span(row_loops).subspan(first, count));
    }
  }
  return bound;
}

}  // namespace tarry::cpu
