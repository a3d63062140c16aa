#include "cpu/fusion/fusion.h"

#include <algorithm>
#include <climits>
#include <memory_resource>

#include "cpu/fusion/recompute.h"
#include "ir/choices.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

using ir::Family;
using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// Bounds the time that LLVM takes over one kernel, and the registers that it spills.
constexpr size_t kMaxTerms = 256;
// A value with more uses than this is stored, however cheap it is.
constexpr size_t kMaxCopies = 16;
// Only for reserving memory.
constexpr size_t kUsualTerms = 16;
// A value may be computed more than once if it runs in at most one of this many iterations of its
// nest, or if the nest has at most kTinyNest iterations.
constexpr int64_t kAmortised = 16;
constexpr int64_t kTinyNest = 64;

// A position is a node's index in the graph. These two come after all of them.
constexpr int kNever = INT_MAX;
constexpr int kAtTheEnd = INT_MAX - 1;

// A term that wants a value.
struct Use {
  int step;
  int term;
};

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph),
        cost_(recompute_costs(graph)),
        uses_(graph.values.size(), &memory_),
        first_read_(graph.values.size(), kNever),
        overwritten_(graph.values.size(), kNever) {
    for (ValueId output : graph.outputs) need_in_memory(output, kAtTheEnd);
    for (int n = 0; n < std::ssize(graph.nodes); ++n) {
      const Node& node = graph.nodes[n];
      for (int i = 0; i < node.result_count && Graph::tied_operand(node, i) >= 0; ++i) {
        int& first = overwritten_[graph.strip_aliases(node.operands[Graph::tied_operand(node, i)])];
        first = std::min(first, n);
      }
    }
  }

  std::vector<ScheduledStep> run() && {
    steps_.reserve(graph_.nodes.size() / kUsualTerms * 2);
    for (int n = static_cast<int>(graph_.nodes.size()); n-- > 0;) visit(n);
    std::ranges::reverse(steps_);
    return std::move(steps_);
  }

 private:
  Nest& nest(int step) { return steps_[step].nest.value(); }
  Term& term(Use use) { return nest(use.step).terms[use.term]; }
  bool is_stored(ValueId value) const { return first_read_[value] != kNever; }

  void need_in_memory(ValueId value, int position) {
    int& first = first_read_[graph_.strip_aliases(value)];
    first = std::min(first, position);
  }

  // Every use of a value starts as a Load. Visiting its node may turn that into a computation.
  void visit(int n) {
    const Node& node = graph_.nodes[n];
    if (node.family() == Family::Library || node.family() == Family::Effect) return call(n);
    const ValueId value = node.result;
    if (uses_[value].empty() && !is_stored(value)) return;
    switch (node.prim) {
      case Prim::Input: return;
      case Prim::Undefined: steps_.push_back({n}); return;
      case Prim::Bitcast:
        for (Use use : uses_[value]) need_in_memory(value, steps_[use.step].node);
        return;
      case Prim::View: return copy_view(n);
      case Prim::Write: return write(n);
      case Prim::Scalar:
      case Prim::Constant:
        for (Use use : uses_[value]) term(use).kind = Term::Compute;
        if (is_stored(value)) root(n);
        return;
      default:
        if (!try_inline(node) && !try_attach(node)) root(n);
    }
  }

  // Whether a small view or gather should be copied out before its base is updated in place.
  // Reading it after that, at `position`, would force a copy of the whole base.
  bool must_copy_first(const Node& part, int position) const {
    const ValueId base = part.prim == Prim::Gather ? graph_.strip_views(part.operands[0])
                                                   : graph_.strip_aliases(part.operands[0]);
    return overwritten_[base] < position && graph_.values[part.result].node < overwritten_[base] &&
           ir::choose(2 * graph_.type(part.result).bytes() < graph_.type(base).bytes());
  }

  // If the user takes strides, a view is read where it lies. Otherwise it is stored first.
  StridedOperand as_operand(ValueId value, int position, bool takes_strides) {
    const Node& node = graph_.producer(value);
    const ir::Dims& shape = graph_.type(value).shape;
    if (takes_strides && node.prim == Prim::View && !must_copy_first(node, position)) {
      return {node.operands[0], graph_.region(node), Graph::shift(node)};
    }
    return {value, {shape, ir::row_major_strides(shape)}};
  }

  // A node that is never fused gets a step of its own, and needs its operands in memory.
  void call(int n) {
    const Node& node = graph_.nodes[n];
    ScheduledStep step{n};
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (graph_.type(node.operands[i]).dtype == ir::DType::Token) continue;
      const bool whole = node.prim == Prim::HostCall || Graph::tied_operand(node, 0) == i;
      step.operands.push_back(as_operand(node.operands[i], n, !whole));
      need_in_memory(step.operands.back().value, n);
    }
    steps_.push_back(std::move(step));
    if (node.prim != Prim::Check) next_call_ = n;
  }

  int add_term(int step, Term term) {
    std::vector<Term>& terms = nest(step).terms;
    terms.push_back(term);
    return static_cast<int>(terms.size()) - 1;
  }

  // The term for `value` at `access`, looking through views where the access stays affine.
  // `copying` says that the nest exists to copy this view, and so must look through it.
  int request(int step, ValueId value, AccessId access, bool copying = false) {
    const int position = steps_[step].node;
    if (graph_.type(value).rank() == 0) access = Space::kFixed;
    const Node& node = graph_.producer(value);
    if (node.prim == Prim::View && (copying || !must_copy_first(node, position))) {
      const ValueId shift = Graph::shift(node);
      const Space::Compose compose = copying ? ir::compose : ir::compose_if_chosen;
      if (const auto inner =
              nest(step).space.through(access, graph_.region(node), shift, compose)) {
        if (shift == ir::kNoValue) return request(step, node.operands[0], *inner);
        need_in_memory(node.operands[0], position);
        return add_term(step, {Term::Load, node.operands[0], *inner});
      }
    }
    const std::vector<Term>& terms = nest(step).terms;
    const auto known = std::ranges::find_if(terms, [&](const Term& term) {
      return term.value == value && term.access == access && term.kind == Term::Load;
    });
    if (known != terms.end()) return static_cast<int>(known - terms.begin());
    uses_[value].push_back({step, add_term(step, {Term::Load, value, access})});
    return uses_[value].back().term;
  }

  int open_nest(int n, const ir::Dims& shape, const ir::Dims& order) {
    steps_.push_back({n, Nest{Space(shape, order, graph_.sizes)}});
    const int step = static_cast<int>(steps_.size()) - 1;
    nest(step).terms.reserve(kUsualTerms);
    return step;
  }

  // Opens a nest that visits the node's result in row-major order. Returns its step and that
  // access.
  std::pair<int, AccessId> open_root(int n) {
    const ir::Type& type = graph_.type(graph_.nodes[n].result);
    const int step = open_nest(n, type.shape, ir::all_dims(type.rank()));
    return {step, nest(step).space.enter({type.shape, ir::row_major_strides(type.shape)})};
  }

  void root(int n) {
    const Node& node = graph_.nodes[n];
    const auto [step, access] = open_root(n);
    const Use use{step, add_term(step, {Term::Load, node.result, access})};
    nest(step).stores.push_back({node.result, use.term, access});
    ensure(compute(node, use), "a nest cannot compute its own root");
  }

  void copy_view(int n) {
    const ValueId value = graph_.nodes[n].result;
    const auto [step, access] = open_root(n);
    const int source = request(step, value, access, true);
    nest(step).stores.push_back({value, source, access});
  }

  void write(int n) {
    const Node& node = graph_.nodes[n];
    const ir::Strided region = graph_.region(node);
    const int step = open_nest(n, region.shape, ir::memory_order(region.strides));
    const AccessId target = nest(step).space.enter(region, Graph::shift(node));
    const AccessId source =
        nest(step).space.enter({region.shape, ir::row_major_strides(region.shape)});
    const int update = request(step, node.operands[1], source);
    nest(step).stores.push_back({node.result, update, target});
    need_in_memory(node.operands[0], n);
  }

  // Whether the node may join the nest of this use.
  bool has_room(const Node& node, Use use) {
    // A reduction does not move past a call. Its large operand would leave the cache meanwhile, and
    // would have to stay in memory for longer.
    if (node.family() == Family::Reduction && next_call_ < steps_[use.step].node) return false;
    if (node.prim == Prim::Gather && must_copy_first(node, steps_[use.step].node)) return false;
    return nest(use.step).terms.size() < kMaxTerms;
  }

  // Whether all its uses are in one nest, where inlining would repeat little or none of its work.
  bool repeats_little(ValueId value) {
    const int step = uses_[value][0].step;
    const Space& space = nest(step).space;
    int64_t evaluations = 0;
    for (Use use : uses_[value]) {
      if (use.step != step) return false;
      evaluations += space.evaluations(term(use).access);
    }
    const bool is_amortised =
        space.iterations() <= kTinyNest || evaluations * kAmortised <= space.iterations();
    return ir::choose(evaluations <= graph_.type(value).numel() ||
                      (graph_.sizes == ir::Sizes::Fixed && is_amortised));
  }

  bool try_inline(const Node& node) {
    const ValueId value = node.result;
    const auto& uses = uses_[value];
    if (is_stored(value)) return false;
    if (cost_[value] != RecomputeCost::Free) {
      // A nest may be unable to express a reduction or a gather. Inlining cannot be undone, so
      // those are tried only if they have a single use.
      const bool may_fail = node.family() == Family::Reduction || node.prim == Prim::Gather;
      if (uses.size() > (may_fail ? 1 : kMaxCopies)) return false;
      if (!std::ranges::all_of(uses, [&](Use use) { return has_room(node, use); })) return false;
      if (cost_[value] != RecomputeCost::Cheap && !repeats_little(value)) return false;
    }
    return std::ranges::all_of(uses, [&](Use use) { return compute(node, use); });
  }

  bool try_attach(const Node& node) {
    const ValueId value = node.result;
    const auto& uses = uses_[value];
    if (uses.empty()) return false;
    // Steps are numbered from last to first.
    const Use first = std::ranges::max(uses, {}, &Use::step);
    const AccessId access = term(first).access;
    if (std::ranges::count(uses, first.step, &Use::step) > 1 ||
        first_read_[value] <= steps_[first.step].node || !has_room(node, first) ||
        !nest(first.step).space.make_storable(access, graph_.type(value).numel()) ||
        !compute(node, first)) {
      return false;
    }
    nest(first.step).stores.push_back({value, first.term, access});
    return true;
  }

  // Turns a load of the node's result into its computation, if the nest can express that.
  bool compute(const Node& node, Use use) {
    Term computed = term(use);
    computed.kind = node.prim == Prim::Iota ? Term::Position : Term::Compute;
    std::optional<AccessId> access = computed.access;
    Space& space = nest(use.step).space;
    if (node.prim == Prim::Gather) return gather(node, use);
    if (node.family() == Family::Reduction) {
      access =
          space.through_reduction(computed.access, graph_.type(node.operands[0]).shape, node.attrs);
    }
    if (!access) return false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      computed.operands[i] = request(use.step, node.operands[i], *access);
    }
    if (node.prim == Prim::Uniform) {
      computed.operands[2] = add_term(use.step, {Term::Position, node.result, *access});
    }
    term(use) = computed;
    return true;
  }

  bool gather(const Node& node, Use use) {
    const int position = steps_[use.step].node;
    const int64_t dim = node.attrs[0];
    const AccessId access = term(use).access;
    const StridedOperand table = as_operand(node.operands[0], position, true);
    // Where each element would come from if its index were 0.
    ir::Strided start = table.region;
    start.shape = graph_.type(node.result).shape;
    start.strides[dim] = 0;
    const auto inner = nest(use.step).space.through(access, start, table.shift);
    if (!inner) return false;
    need_in_memory(table.value, position);
    const int index = request(use.step, node.operands[1], access);
    term(use) = {
        Term::Gather,           table.value, *inner, {index, -1, -1}, table.region.strides[dim],
        table.region.shape[dim]};
    return true;
  }

  const Graph& graph_;
  std::vector<RecomputeCost> cost_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::vector<std::pmr::vector<Use>> uses_;
  std::vector<int> first_read_;       // the first position at which a value must be in memory
  std::vector<int> overwritten_;      // the first position that updates it in place
  std::vector<ScheduledStep> steps_;  // last to first
  int next_call_ = kNever;  // the position of the nearest call after the node being visited
};

}  // namespace

std::vector<ScheduledStep> fuse(const Graph& graph) { return Fuser(graph).run(); }

}  // namespace tarry::cpu
