// There are two patterns. A row group is matmuls with the same right-hand matrix and bias, such as
// the projections of each step's input. A sum is a chain of additions of shallow matmuls, such as
// the gradient of a weight that every step uses.
#include "cpu/passes/passes.h"

#include <algorithm>
#include <map>

#include "ir/choices.h"
#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry::cpu {
namespace {

using ir::Expr;
using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// Fewer would not repay the copying of their operands.
constexpr size_t kMinMatmuls = 4;
// With a greater M or K than this, a matmul runs well on its own.
constexpr int64_t kThin = 64;
// A smaller matrix stays in the cache, and copies would cost more than they save.
constexpr int64_t kSmallestMatrix = 4096;

// Concatenates along the first dimension.
Expr stacked(const std::vector<Expr>& parts) {
  ir::Type type = parts[0].type();
  type.shape[0] = 0;
  for (const Expr& part : parts) type.shape[0] += part.size(0);
  ir::Builder& builder = parts[0].builder();
  Expr all(builder, builder.add(Prim::Undefined, {}, type));
  int64_t row = 0;
  for (const Expr& part : parts) {
    all = paste(all, 0, row, part);
    row += part.size(0);
  }
  return all;
}

class Joiner {
 public:
  explicit Joiner(const Graph& graph)
      : graph_(graph),
        first_use_(graph.values.size(), std::ssize(graph.nodes)),
        uses_(graph.values.size()) {
    for (int64_t n = std::ssize(graph.nodes); n-- > 0;) {
      for (ValueId operand : graph.nodes[n].operands) {
        if (graph.nodes[n].prim != Prim::View)
          first_use_[operand] = n;
        else
          first_use_[operand] = std::min(first_use_[operand], first_use_[graph.nodes[n].result]);
        ++uses_[operand];
      }
    }
    for (ValueId output : graph.outputs) ++uses_[output];
    find_sums();
    find_row_groups();
  }

  bool found_any() const { return !sums_.empty() || !row_groups_.empty(); }

  Graph rewrite() && {
    new_id_.assign(graph_.values.size(), ir::kNoValue);
    // The matmuls of a row group, and views of them, are translated only when first used. By then
    // the operands of the whole group exist.
    for (const Node& node : graph_.nodes) {
      if (!group_of_.contains(graph_.nodes[ready_at(node.result)].result)) translate(node.result);
    }
    std::vector<ValueId> outputs;
    for (ValueId output : graph_.outputs) outputs.push_back(translate(output).id());
    Graph joined = ir::remove_dead_code(std::move(builder_).finish(outputs));
    joined.sizes = graph_.sizes;
    return joined;
  }

 private:
  // factor * matmul
  struct Term {
    ValueId product;
    ValueId factor;  // kNoValue for 1
  };
  struct Sum {
    ValueId start;  // kNoValue for 0
    std::vector<Term> terms;
  };

  // The value's node, if it is an unbatched Matmul of float32 or float64; otherwise null.
  const Node* matmul_node(ValueId value) const {
    const Node& node = graph_.producer(value);
    const ir::Type& type = graph_.type(value);
    return node.prim == Prim::Matmul && type.rank() == 2 && type.dtype >= ir::DType::F32 ? &node
                                                                                         : nullptr;
  }

  // If `value` is a transpose with one use, its operand and true. Otherwise `value` and false.
  std::pair<ValueId, bool> untransposed(ValueId value) const {
    const Node& node = graph_.producer(value);
    if (node.prim != Prim::View || node.operands.size() > 1 || uses_[value] > 1)
      return {value, false};
    const ir::Dims& shape = graph_.type(node.operands[0]).shape;
    const bool transposes = shape.size() == 2 &&
                            graph_.region(node) == ir::Strided{{shape[1], shape[0]}, {1, shape[1]}};
    return {transposes ? node.operands[0] : value, transposes};
  }

  // Whether `value` is a large matmul with a small K, perhaps transposed, that has one use.
  bool is_shallow(ValueId value) const {
    const ValueId inner = untransposed(value).first;
    const Node* node = matmul_node(inner);
    return node != nullptr && node->operands.size() == 2 && uses_[value] == 1 &&
           uses_[inner] == 1 &&
           ir::choose(graph_.type(node->operands[0]).shape[1] <= kThin &&
                      graph_.type(value).numel() >= kSmallestMatrix);
  }

  // An addition with an `alpha` is an Fma.
  void find_sums() {
    for (const Node& node : graph_.nodes) {
      if (node.prim != Prim::Fma && node.prim != Prim::Add) continue;
      const bool is_scaled = node.prim == Prim::Fma;
      const bool scales_first = graph_.type(node.operands[0]).rank() == 0;
      const Term term =
          is_scaled ? Term{node.operands[scales_first ? 1 : 0], node.operands[scales_first ? 0 : 1]}
                    : Term{node.operands[1], ir::kNoValue};
      const ValueId before = node.operands[is_scaled ? 2 : 0];
      if ((is_scaled && graph_.type(term.factor).rank() != 0) || !is_shallow(term.product))
        continue;
      Sum sum{before, {}};
      if (is_shallow(before)) sum = {ir::kNoValue, {{before, ir::kNoValue}}};
      if (uses_[before] == 1 && sums_.contains(before))
        sum = std::move(sums_.extract(before).mapped());
      sum.terms.push_back(term);
      sums_[node.result] = std::move(sum);
    }
    std::erase_if(sums_, [](const auto& entry) { return entry.second.terms.size() < kMinMatmuls; });
  }

  // The node after which a value is available. A view is available as soon as its base is.
  int64_t ready_at(ValueId value) const {
    const Node& node = graph_.producer(value);
    return node.prim == Prim::View ? ready_at(node.operands[0]) : graph_.values[value].node;
  }

  void find_row_groups() {
    struct Candidates {
      std::vector<ValueId> matmuls;
      int64_t needed_at = 0;  // the first use of any, by when later ones must have their operands
    };
    std::map<std::pair<ValueId, ValueId>, Candidates> by_operands;
    const auto close = [&](Candidates& candidates) {
      if (candidates.matmuls.size() >= kMinMatmuls) {
        for (ValueId value : candidates.matmuls) group_of_[value] = row_groups_.size();
        row_groups_.push_back(std::move(candidates.matmuls));
      }
      candidates = {};
    };
    for (const Node& node : graph_.nodes) {
      if (matmul_node(node.result) == nullptr ||
          ir::choose(graph_.type(node.result).shape[0] > kThin ||
                     graph_.type(node.operands[1]).numel() < kSmallestMatrix)) {
        continue;
      }
      // A bias must be the same for every row.
      const ValueId bias = node.operands.size() == 3 ? node.operands[2] : ir::kNoValue;
      const Node& source = graph_.producer(node.operands.back());
      if (bias != ir::kNoValue &&
          (source.prim != Prim::View || graph_.region(source).strides[0] != 0))
        continue;
      // An operand that is itself a matmul may be delayed by a group of its own.
      if (std::ranges::any_of(node.operands, [&](ValueId x) {
            return graph_.nodes[ready_at(x)].prim == Prim::Matmul;
          }))
        continue;
      Candidates& candidates = by_operands[{node.operands[1], bias}];
      if (ready_at(node.operands[0]) >= candidates.needed_at) close(candidates);
      candidates.needed_at = candidates.matmuls.empty()
                                 ? first_use_[node.result]
                                 : std::min(candidates.needed_at, first_use_[node.result]);
      candidates.matmuls.push_back(node.result);
    }
    for (auto& entry : by_operands) close(entry.second);
  }

  Expr translate(ValueId value) {
    if (new_id_[value] == ir::kNoValue) {
      const Node& node = graph_.producer(value);
      if (const auto group = group_of_.find(value); group != group_of_.end()) {
        join_rows(row_groups_[group->second]);
      } else if (const auto sum = sums_.find(value); sum != sums_.end()) {
        new_id_[value] = join_sum(sum->second, node.origin).id();
      } else {
        Node copy{node.prim, node.operands, node.attrs, node.callee, node.origin};
        for (ValueId& operand : copy.operands) operand = translate(operand).id();
        builder_.set_origin(node.origin);
        const ValueId first = node.prim == Prim::Token
                                  ? builder_.token()
                                  : builder_.add(std::move(copy), graph_.result_types(node));
        for (int i = 0; i < node.result_count; ++i) new_id_[node.result + i] = first + i;
      }
    }
    return {builder_, new_id_[value]};
  }

  void join_rows(const std::vector<ValueId>& matmuls) {
    const Node& first = graph_.producer(matmuls[0]);
    std::vector<Expr> parts;
    for (ValueId value : matmuls) parts.push_back(translate(graph_.producer(value).operands[0]));
    const Expr b = translate(first.operands[1]);
    const Expr bias =
        first.operands.size() == 3 ? translate(first.operands[2]).narrow(0, 0, 1) : Expr();
    builder_.set_origin(first.origin);
    const Expr all = matmul(stacked(parts), b, bias);
    for (int64_t i = 0, row = 0; i < std::ssize(parts); row += parts[i++].size(0))
      new_id_[matmuls[i]] = all.narrow(0, row, parts[i].size(0)).id();
  }

  Expr join_sum(const Sum& sum, int32_t origin) {
    std::vector<Expr> lefts;
    std::vector<Expr> rights;
    for (const Term& term : sum.terms) {
      const auto [inner, transposed] = untransposed(term.product);
      const Node& node = graph_.producer(inner);
      Expr left = translate(node.operands[0]).permute({1, 0});
      Expr right = translate(node.operands[1]);
      if (transposed) std::swap(left, right);
      lefts.push_back(left);
      rights.push_back(term.factor == ir::kNoValue ? right : right * translate(term.factor));
    }
    const Expr start = sum.start == ir::kNoValue ? Expr() : translate(sum.start);
    builder_.set_origin(origin);
    const Expr left = stacked(lefts);
    const Expr total = matmul(left.permute({1, 0}), stacked(rights));
    return start ? start + total : total;
  }

  const Graph& graph_;
  std::vector<int64_t> first_use_;  // through views
  std::vector<int> uses_;
  std::map<ValueId, Sum> sums_;  // by their last partial sum
  std::vector<std::vector<ValueId>> row_groups_;
  std::map<ValueId, size_t> group_of_;
  ir::Builder builder_;
  std::vector<ValueId> new_id_;
};

}  // namespace

Graph join_matmuls(Graph graph) {
  Joiner joiner(graph);
  return joiner.found_any() ? std::move(joiner).rewrite() : std::move(graph);
}

}  // namespace tarry::cpu
