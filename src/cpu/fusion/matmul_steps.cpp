#include "cpu/fusion/matmul_steps.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/choices.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// Unpacking or casting weights takes fewer nodes than this.
constexpr size_t kMaxLineage = 64;
// A smaller result is still in the cache when a nest of its own reads it.
constexpr int64_t kLeastEpilogueBytes = 64 << 10;

class LineageFinder {
 public:
  explicit LineageFinder(const Graph& graph) : graph_(graph) {}

  bool add(ValueId value) {
    const auto known = std::ranges::find(seen_, value);
    lineage_.signature.push_back(known - seen_.begin());
    if (known != seen_.end()) return true;
    const Node& node = graph_.producer(value);
    if (node.family() >= ir::Family::Library || seen_.size() == kMaxLineage) return false;
    seen_.push_back(value);
    const ir::Type& type = graph_.type(value);
    record({static_cast<int64_t>(node.prim), static_cast<int64_t>(type.dtype),
            std::ssize(node.operands)});
    if (node.prim == Prim::Input) {
      lineage_.inputs.push_back(value);
    } else if (node.prim == Prim::Scalar) {
      lineage_.runtime_scalars.push_back(graph_.scalar_of(value));
    } else {
      lineage_.computed.push_back(value);
      record(node.attrs);
    }
    record(type.shape);
    return std::ranges::all_of(node.operands, [&](ValueId operand) { return add(operand); });
  }

  std::optional<Lineage> result() && {
    std::vector<ValueId>& inputs = lineage_.inputs;
    if (inputs.empty()) return {};
    const auto bytes = [&](ValueId x) { return graph_.type(x).bytes(); };
    const int64_t largest =
        std::min(ir::choose(std::ranges::max_element(inputs, {}, bytes) - inputs.begin()),
                 std::ssize(inputs) - 1);
    lineage_.signature.push_back(largest);
    std::swap(inputs[0], inputs[largest]);
    return std::move(lineage_);
  }

 private:
  void record(const ir::Dims& numbers) {
    lineage_.signature.push_back(std::ssize(numbers));
    lineage_.signature.insert(lineage_.signature.end(), numbers.begin(), numbers.end());
  }

  const Graph& graph_;
  ir::ValueIds seen_;
  Lineage lineage_;
};

class Arranger {
 public:
  Arranger(const Graph& graph, std::vector<ScheduledStep>& steps)
      : graph_(graph),
        steps_(steps),
        reads_(graph.values.size()),
        writer_(graph.values.size(), -1),
        places_(steps.size()) {
    for (int s = 0; s < std::ssize(steps); ++s) {
      places_[s] = {s, kAnchor};
      for_reads(steps[s], [&](ValueId value) { ++reads_[value]; });
      if (!steps[s].nest) continue;
      for (const Store& store : steps[s].nest->stores) writer_[store.value] = s;
    }
    for (ValueId output : graph.outputs) ++reads_[graph.strip_aliases(output)];
  }

  std::vector<ScheduledStep> run() && {
    for (int s = 0; s < std::ssize(steps_); ++s) {
      if (steps_[s].nest || weight_count(graph_.nodes[steps_[s].node]) == 0) continue;
      places_[s] = {find_epilogue(s), kMatmul};
      find_preparing_steps(s);
    }
    std::vector<int> order(steps_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int s) { return places_[s]; });
    std::vector<ScheduledStep> arranged;
    arranged.reserve(steps_.size());
    for (int s : order) arranged.push_back(std::move(steps_[s]));
    return arranged;
  }

 private:
  // Steps that move to the place of one step, their anchor, come in this order.
  enum Rank : uint8_t { kPreparing, kMatmul, kAnchor };

  template <class Body>
  void for_reads(const ScheduledStep& step, const Body& body) const {
    const Node& node = graph_.nodes[step.node];
    if (node.prim == Prim::Write) body(graph_.strip_aliases(node.operands[0]));
    for (const StridedOperand& operand : step.operands) body(graph_.strip_aliases(operand.value));
    if (!step.nest) return;
    for (const Term& term : step.nest->terms) {
      if (term.reads_memory()) body(graph_.strip_aliases(term.value));
    }
  }

  // Returns the step of the epilogue, or else the matmul's own.
  int find_epilogue(int matmul) {
    const Node& node = graph_.nodes[steps_[matmul].node];
    const ir::Type& type = graph_.type(node.result);
    if (node.prim == Prim::Convolution) {
      const auto w = ir::WindowAttrs::unpack(node.attrs);
      if (!w.channels_last || w.transposed || w.groups > 1) return matmul;
    }
    if (ir::choose(type.bytes() < kLeastEpilogueBytes) || graph_.sizes != ir::Sizes::Fixed)
      return matmul;
    for (int s = matmul + 1; s < std::ssize(steps_); ++s) {
      // A write may be to one of the matmul's operands, which would then have to be copied.
      std::optional<Nest>& nest = steps_[s].nest;
      if (!nest || graph_.nodes[steps_[s].node].prim == Prim::Write) break;
      const auto reads_result = [&](const Term& term) {
        return term.reads_memory() && graph_.strip_aliases(term.value) == node.result;
      };
      const auto first = std::ranges::find_if(nest->terms, reads_result);
      if (first == nest->terms.end()) continue;
      const bool reads_in_step = std::ranges::all_of(nest->terms, [&](const Term& term) {
        return !reads_result(term) || (term.kind == Term::Load && term.access == first->access &&
                                       graph_.type(term.value).dtype == type.dtype);
      });
      return reads_in_step && try_blocks(*nest, first->access, type) ? s : matmul;
    }
    return matmul;
  }

  static bool try_blocks(Nest& nest, AccessId access, const ir::Type& result) {
    Space space = nest.space;
    const int64_t columns = result.shape.back();
    const ir::Dims matrix{result.numel() / columns, columns};
    if (space.iterations() != result.numel() || space[access].shift != ir::kNoValue ||
        std::ranges::any_of(space.axes(), [](const Axis& a) { return a.column || a.unrolled; }) ||
        !space.make_storable(access, result.numel()) || matrix[0] == 1) {
      return false;
    }
    const std::optional<AccessId> row = space.through(access, {matrix, {1, 0}});
    const std::optional<AccessId> column = space.through(access, {matrix, {0, 1}});
    if (!row || !column) return false;
    nest.space = std::move(space);
    nest.block = {*row, *column};
    return true;
  }

  // From the last to the first, a step joins if those that have joined are all that read it.
  void find_preparing_steps(int matmul) {
    ScheduledStep& step = steps_[matmul];
    const Node& node = graph_.nodes[step.node];
    // Float32 and float64 weights that are computed are seldom the same in the next run.
    if (node.prim != Prim::QuantizedMatmul && !is_half(graph_.type(node.operands[0]).dtype)) return;
    const std::optional<Lineage> lineage = lineage_of(graph_, step);
    if (!lineage) return;
    std::vector<int> candidates;
    for (ValueId value : lineage->computed) {
      if (writer_[value] >= 0) candidates.push_back(writer_[value]);
    }
    std::ranges::sort(candidates, std::greater());
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
    std::vector<ValueId> reads;
    for (size_t i = 1; i <= weight_count(node); ++i)
      reads.push_back(graph_.strip_aliases(step.operands[i].value));
    for (int s : candidates) {
      const Node& root = graph_.nodes[steps_[s].node];
      const bool updates_input =
          root.prim == Prim::Write &&
          graph_.producer(graph_.strip_aliases(root.operands[0])).prim == Prim::Input;
      const bool is_private =
          std::ranges::all_of(steps_[s].nest.value().stores, [&](const Store& store) {
            return std::ranges::count(lineage->computed, store.value) > 0 &&
                   std::ranges::count(reads, store.value) == reads_[store.value];
          });
      if (updates_input || !is_private) continue;
      for_reads(steps_[s], [&](ValueId value) { reads.push_back(value); });
      places_[s] = {places_[matmul].first, kPreparing};
      ++step.preparing_steps;
    }
  }

  const Graph& graph_;
  std::vector<ScheduledStep>& steps_;
  std::vector<int> reads_;                    // by value: how many terms and operands read it
  std::vector<int> writer_;                   // by value: the nest that stores it, or -1
  std::vector<std::pair<int, Rank>> places_;  // by step
};

}  // namespace

size_t weight_count(const Node& node) {
  if (node.prim != Prim::QuantizedMatmul)
    return node.prim == Prim::Matmul || node.prim == Prim::GroupedMatmul ||
                   node.prim == Prim::Convolution
               ? 1
               : 0;
  const auto has = ir::QuantizedAttrs::unpack(node.attrs);
  return 1 + size_t{has.scales} + size_t{has.zeros};
}

std::optional<Lineage> lineage_of(const Graph& graph, const ScheduledStep& matmul) {
  LineageFinder finder(graph);
  for (size_t i = 1; i <= weight_count(graph.nodes[matmul.node]); ++i) {
    if (!finder.add(graph.strip_aliases(matmul.operands[i].value))) return {};
  }
  return std::move(finder).result();
}

// A fused matmul's work may wait until the last has been called. So whatever else one reads must
// outlast them all, and none may read another's result.
bool fuses_with_next_matmul(const Graph& graph, std::span<const ScheduledStep> steps, size_t s) {
  size_t next = s + 1;
  while (next < steps.size() && steps[next].nest) ++next;
  if (next == steps.size() || std::cmp_not_equal(next - s - 1, steps[next].preparing_steps) ||
      (next + 1 < steps.size() && is_epilogue(steps[next + 1]))) {
    return false;
  }
  const auto others_of = [&](const ScheduledStep& step) {
    return std::span(step.operands).subspan(1 + weight_count(graph.nodes[step.node]));
  };
  const auto goes_with = [&](const ScheduledStep& one, const ScheduledStep& other) {
    const auto lasts = [&](const StridedOperand& x) {
      return graph.producer(graph.strip_aliases(x.value)).prim == Prim::Input ||
             std::ranges::count(others_of(other), x.value, &StridedOperand::value) > 0;
    };
    return is_matmul(graph.nodes[one.node]) && one.operands[0].value == other.operands[0].value &&
           std::ranges::all_of(others_of(one), lasts) && lineage_of(graph, one).has_value();
  };
  return weight_count(graph.nodes[steps[next].node]) > 0 && goes_with(steps[s], steps[next]) &&
         goes_with(steps[next], steps[s]);
}

std::vector<ScheduledStep> arrange_around_matmuls(const Graph& graph,
                                                  std::vector<ScheduledStep> steps) {
  if (std::ranges::all_of(steps, [](const ScheduledStep& step) { return step.nest.has_value(); }))
    return steps;
  return Arranger(graph, steps).run();
}

}  // namespace tarry::cpu
