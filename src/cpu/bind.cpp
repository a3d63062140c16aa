#include "cpu/bind.h"

#include <utility>

#include "cpu/attention.h"
#include "cpu/convolution.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/routines.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// A place in memory, found when the program runs.
struct Address {
  BlockId block;
  int64_t bytes = 0;
  int shift_word = -1;
  int element_bytes = 0;

  std::byte* in(const Run& run) const {
    return run.addresses[block] + bytes +
           (shift_word < 0 ? 0 : run.words[shift_word] * element_bytes);
  }
};

// Turns the steps of a planned graph into actions, which hold all that they need of it.
class Binder {
 public:
  Binder(const Graph& graph, const MemoryPlan& plan, const Host& host, KernelCache& kernels)
      : graph_(graph), plan_(plan), host_(host), threads_(&host.threads), kernels_(kernels) {}

  std::vector<Action> nest(const Node& root, BlockId staging, const Kernel& kernel, Launch launch,
                           Code code) const {
    std::vector<Action> actions;
    const bool moved = root.prim == Prim::Write && block(root.result) != block(root.operands[0]);
    if (moved) actions.push_back(keep_the_rest(root));
    actions.push_back(launch_kernel(staging, kernel, std::move(launch), std::move(code)));
    if (staging >= 0) {
      actions.emplace_back([staging, to = block(root.result), region = shifted_region(root),
                            size = size_of(graph_.type(root.result).dtype)](Run& run) {
        paste(run.addresses[staging], run.addresses[to], region(run), size);
      });
    }
    return actions;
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

  std::function<ir::Strided(const Run&)> shifted_region(const Node& write) const {
    return [region = graph_.region(write),
            word = graph_.word_of(Graph::shift(write))](const Run& run) {
      return ir::Strided{region.shape, region.strides,
                         region.offset + (word < 0 ? 0 : run.words[word])};
    };
  }

  Action copy(BlockId from, BlockId to) const {
    return [threads = threads_, from, to, bytes = plan_.blocks[to].bytes](Run& run) {
      copy_bytes(*threads, run.addresses[from], run.addresses[to], bytes);
    };
  }

  Action keep_the_rest(const Node& write) const {
    const ir::Type& type = graph_.type(write.result);
    return [threads = threads_, from = block(write.operands[0]), to = block(write.result),
            bytes = type.bytes(), size = size_of(type.dtype),
            region = shifted_region(write)](Run& run) {
      copy_around(*threads, run.addresses[from], run.addresses[to], bytes, region(run), size);
    };
  }

  Action launch_kernel(BlockId staging, const Kernel& kernel, Launch launch, Code code) const {
    std::vector<std::pair<int, Address>> pointers;
    for (const Launch::Pointer& p : launch.pointers) {
      const BlockId id = p.value == ir::kNoValue ? staging : block(p.value);
      pointers.push_back(
          {p.argument, {id, launch.arguments[p.argument], p.shift_word, p.element_bytes}});
    }
    Grid grid{std::move(launch.extents), kernel.row_axes, kernel.vector_axis, kernel.lanes,
              launch.work};
    return [threads = threads_, code = std::move(code), grid = std::move(grid),
            arguments = std::move(launch.arguments), pointers = std::move(pointers),
            scalars = std::move(launch.scalars)](Run& run) {
      run.arguments = arguments;
      for (const auto& [index, address] : pointers) {
        run.arguments[index] = reinterpret_cast<int64_t>(address.in(run));
      }
      for (const auto& [index, word] : scalars) run.arguments[index] = run.words[word];
      run_kernel(*threads, code.function, grid, run.arguments.data());
    };
  }

  Routine prepare(const Step& step) const {
    const Node& node = graph_.nodes[step.node];
    std::vector<ArrayType> operands = operand_types(graph_, step);
    if (node.prim == Prim::Scatter) return prepare_scatter(node, operands);
    if (node.prim == Prim::Matmul && has_own_matmul(operands)) {
      return prepare_matmul(operands, kernels_, *threads_);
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

  Action invoke(const Step& step, std::vector<Address> addresses,
                std::vector<BlockId> adopted) const {
    const Node& node = graph_.nodes[step.node];
    const size_t operand_count = addresses.size();
    std::function<void(Run&)> body;
    if (node.prim == Prim::HostCall) {
      body = [op = std::static_pointer_cast<const runtime::HostOp>(node.callee),
              origin = node.origin, word = node.attrs[0]](Run& run) {
        run.given.call(*op, origin, run.pointers, word, run.results);
      };
    } else {
      if (adopted.empty()) addresses.push_back({block(node.result)});
      body = [routine = prepare(step), operand_count](Run& run) {
        const std::span pointers(run.pointers);
        routine.run({pointers.first(operand_count), pointers.subspan(operand_count), run.results});
      };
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
  const Host& host_;
  const Threads* threads_;
  KernelCache& kernels_;
};

}  // namespace

std::vector<Program::Step> bind(Schedule& schedule, const Host& host, KernelCache& kernels) {
  std::vector<Code> codes = kernels.load(schedule.kernels);
  const Binder binder(schedule.graph, schedule.plan, host, kernels);
  std::vector<Program::Step> bound;
  for (size_t s = 0, k = 0; s < schedule.steps.size(); ++s) {
    const Step& step = schedule.steps[s];
    bound.push_back({describe(schedule.graph, step)});
    if (!step.nest) {
      bound.back().actions = binder.call(step);
      continue;
    }
    bound.back().actions =
        binder.nest(schedule.graph.nodes[step.node], schedule.plan.staging[s], schedule.kernels[k],
                    std::move(schedule.launches[k]), std::move(codes[k]));
    ++k;
  }
  return bound;
}

}  // namespace tarry::cpu
