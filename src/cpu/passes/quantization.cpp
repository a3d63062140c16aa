#include "cpu/passes/passes.h"

#include <algorithm>

#include "cpu/fusion/space.h"
#include "cpu/passes/rewrite.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::DType;
using ir::Expr;
using ir::Graph;
using ir::Node;
using ir::Prim;
using ir::ValueId;

// Groups are padded to eight elements or more, which for smaller ones would be mostly padding.
constexpr int64_t kLeastGroup = 4;
// A sum of more products of differences between bytes could overflow 32 bits.
constexpr int64_t kMostIntegerTerms = 1 << 15;

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }
bool is_wide_integer(DType dtype) { return dtype == DType::I32 || dtype == DType::I64; }

// A value, and which of its elements each element of the matrix uses.
struct Use {
  ValueId value = ir::kNoValue;
  AccessId access = Space::kFixed;

  explicit operator bool() const { return value != ir::kNoValue; }
};

// Takes one operand of a product apart, as (integers - zeros) * scales or integers * scales +
// zeros.
class Dequantization {
 public:
  Dequantization(const Graph& graph, ValueId matrix, bool is_right)
      : graph_(graph),
        type_(graph.type(matrix)),
        space_(type_.shape, ir::all_dims(type_.rank()), ir::Sizes::VaryingAndTiny) {
    const auto index_along = [&](int dim) {
      Dims strides(type_.shape.size());
      if (dim >= 0) strides[dim] = 1;
      return space_.enter({type_.shape, strides});
    };
    const int rank = type_.rank();
    indices_ = {index_along(rank - 3), index_along(rank - (is_right ? 1 : 2)),
                index_along(rank - (is_right ? 2 : 1))};
    if (!match_sum({matrix, space_.enter({type_.shape, ir::row_major_strides(type_.shape)})}))
      integers = {};
  }

  explicit operator bool() const { return bool(integers); }
  DType dtype(Use use) const { return graph_.type(use.value).dtype; }

  // How many consecutive depths have the same scale and zero point.
  int64_t group_size() const {
    int64_t size = 1;
    for (size_t a = space_.axes().size(); a-- > 0;) {
      if (!runs_along(kK, a)) continue;
      if (space_[scales.access].strides[a] != 0 || space_[zeros.access].strides[a] != 0) break;
      size *= space_.axes()[a].extent;
    }
    return size;
  }

  // As (batch?, row, K), taking one value of K in every `period`.
  Expr array(ir::Builder& builder, Use use, int64_t period = 1) const {
    const Access access = space_[use.access];
    ir::Strided region{{}, {}, access.offset};
    Dims shape;
    for (const Index index : {kBatch, kRow, kK}) {
      const size_t first = region.shape.size();
      for (size_t a = 0; a < space_.axes().size(); ++a) {
        if (!runs_along(index, a)) continue;
        if (index == kK && space_[indices_[kK]].strides[a] < period) continue;
        region.shape.push_back(space_.axes()[a].extent);
        region.strides.push_back(access.strides[a]);
      }
      if (index != kBatch || type_.rank() == 3)
        shape.push_back(ir::product({region.shape.begin() + first, region.shape.end()}));
    }
    return Expr(builder, builder.view(use.value, region, access.shift)).reshape(shape);
  }

  Use integers;
  Use scales;  // these two may be absent
  Use zeros;
  bool zeros_are_added = false;

 private:
  enum Index : uint8_t { kBatch, kRow, kK };

  bool runs_along(Index index, size_t axis) const {
    return space_[indices_[index]].strides[axis] != 0;
  }
  const Node& producer(Use use) const { return graph_.producer(use.value); }
  Use operand(Use use, size_t i) const {
    const ValueId value = producer(use).operands[i];
    return {value, graph_.type(value).rank() == 0 ? Space::kFixed : use.access};
  }

  // Looks through views, and through the conversions that `is_harmless` accepts.
  template <class Predicate>
  Use source_of(Use use, const Predicate& is_harmless) {
    while (space_[use.access].shift == ir::kNoValue) {
      const Node& node = producer(use);
      if (node.prim == Prim::View) {
        const auto inner = space_.through(use.access, graph_.region(node), Graph::shift(node));
        if (!inner) break;
        use = {node.operands[0], *inner};
      } else if (node.prim == Prim::Convert && is_harmless(dtype(operand(use, 0)), dtype(use))) {
        use = operand(use, 0);
      } else {
        break;
      }
    }
    return use;
  }

  // The node that computes `use`, if only roundings to the product's own precision lie between.
  // Leaving those out brings the result nearer to the exact one.
  Use computed(Use use) {
    const auto is_ours = [&](DType x) { return x == type_.dtype || x == DType::F32; };
    use = source_of(use, [&](DType from, DType to) { return is_ours(from) && is_ours(to); });
    return space_[use.access].shift == ir::kNoValue ? use : Use();
  }
  bool is(Use use, Prim prim) const { return use && producer(use).prim == prim; }

  // Past the conversions that packing makes as well.
  Use stored(Use use) {
    return source_of(use, [&](DType from, DType to) {
      if (is_byte(from)) return size_of(to) > 1;
      return to == DType::F32 && from != DType::Bool && from != DType::F64;
    });
  }

  // Tries `match` on the two operands of a commutative node, in both orders.
  template <class Match>
  bool in_either_order(Use use, const Match& match) {
    return match(operand(use, 0), operand(use, 1)) || match(operand(use, 1), operand(use, 0));
  }

  bool match_sum(Use use) {
    const Use sum = computed(use);
    if (!is(sum, Prim::Add)) return match_product(use);
    return in_either_order(sum, [&](Use x, Use addend) {
      if (!is_float(type_.dtype) || !match_product(x) || zeros) return false;
      zeros = stored(addend);
      zeros_are_added = true;
      return true;
    });
  }

  bool match_product(Use use) {
    const Use product = computed(use);
    scales = zeros = {};
    if (!is(product, Prim::Mul) || !is_float(type_.dtype)) return match_difference(use);
    return in_either_order(product, [&](Use x, Use factor) {
      if (!match_difference(x)) return false;
      scales = stored(factor);
      return true;
    });
  }

  bool match_difference(Use use) {
    Use difference = computed(use);
    // Wide integers cannot wrap around here, as bytes would.
    if (is(difference, Prim::Convert)) {
      const Use before = source_of(operand(difference, 0), [](DType, DType) { return false; });
      if (is_wide_integer(dtype(before)) && space_[before.access].shift == ir::kNoValue &&
          is_float(type_.dtype))
        difference = before;
    }
    const bool subtracts = is(difference, Prim::Sub) && is_float(type_.dtype);
    integers = stored(subtracts ? operand(difference, 0) : difference ? difference : use);
    zeros = subtracts ? stored(operand(difference, 1)) : Use();
    return is_byte(dtype(integers));
  }

  const Graph& graph_;
  ir::Type type_;
  Space space_;
  std::array<AccessId, 3> indices_{};  // each counts along one of the matrix's dimensions
};

// A quick look, which spares most graphs the matching.
bool may_be_dequantized(const Graph& graph, ValueId value, int depth = 0) {
  constexpr int kDeepest = 12;
  const Node& node = graph.producer(value);
  if (is_byte(graph.type(value).dtype)) return true;
  const bool is_part = node.prim == Prim::View || node.prim == Prim::Convert ||
                       (node.prim >= Prim::Add && node.prim <= Prim::Mul);
  return is_part && depth < kDeepest &&
         std::ranges::any_of(
             node.operands, [&](ValueId x) { return may_be_dequantized(graph, x, depth + 1); });
}

Expr transposed(const Expr& x) { return x.permute(x.rank() == 2 ? Dims{1, 0} : Dims{0, 2, 1}); }

// Null if it is no such product. Only a GroupedMatmul has `ends`.
Expr quantized_matmul(const ir::Type& type, const std::vector<Expr>& x, const Expr& ends) {
  ir::Builder& builder = x[0].builder();
  const Dequantization a(builder.graph(), x[0].id(), false);
  const Dequantization b(builder.graph(), x[1].id(), true);
  if (!b) return {};
  const int64_t k = x[0].size(-1);
  const int64_t group = b.group_size();
  if (group < std::min(k, kLeastGroup)) return {};
  const auto has_integer_zeros = [](const Dequantization& side) {
    return !side.zeros || (is_byte(side.dtype(side.zeros)) && !side.zeros_are_added);
  };
  const bool wraps = type.dtype == DType::I32;
  const bool multiplies_integers = a && a.group_size() == k && has_integer_zeros(a) &&
                                   has_integer_zeros(b) && (wraps || group <= kMostIntegerTerms) &&
                                   (b.scales || group == k);
  if (wraps && (!multiplies_integers || x.size() == 3)) return {};

  const bool adds_bias = x.size() == 3 && has_contiguous_rows(builder.graph(), x[2].id());
  const ir::QuantizedAttrs has{.scales = bool(b.scales),
                               .zeros = bool(b.zeros),
                               .bias = adds_bias,
                               .row_scales = multiplies_integers && a.scales,
                               .row_zeros = multiplies_integers && a.zeros,
                               .zeros_are_added = b.zeros_are_added,
                               .ends = bool(ends)};
  std::vector<Expr> operands{multiplies_integers ? a.array(builder, a.integers) : x[0],
                             transposed(b.array(builder, b.integers))};
  if (has.scales) operands.push_back(transposed(b.array(builder, b.scales, group)));
  if (has.zeros) operands.push_back(transposed(b.array(builder, b.zeros, group)));
  if (has.bias) operands.push_back(x[2]);
  if (has.row_scales) operands.push_back(a.array(builder, a.scales, k).to(DType::F32));
  if (has.row_zeros) operands.push_back(a.array(builder, a.zeros, k));
  if (has.ends) operands.push_back(ends);
  if (x.size() == 2 || adds_bias)
    return apply(Prim::QuantizedMatmul, operands, {type}, has.pack())[0];
  const Expr sums =
      apply(Prim::QuantizedMatmul, operands, {{DType::F32, type.shape}}, has.pack())[0];
  return (sums + x[2].widen()).to(type.dtype);
}

// torchao corrects a product of integers by the sums of its weights, which it takes anew at each
// call. They are (0 - (-1)) @ b, for which the packed weights hold the answer.
Graph reuse_column_sums(Graph graph) {
  std::vector<bool> is_packed(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (node.prim != Prim::QuantizedMatmul || graph.type(node.result).dtype != DType::I32) continue;
    const Node& view = graph.producer(node.operands[1]);
    is_packed[graph.strip_aliases(view.prim == Prim::View ? view.operands[0] : view.result)] = true;
  }
  const auto applies = [&](const Node& node) {
    if (node.prim != Prim::ReduceSum || node.attrs.size() != 1) return false;
    const ir::Type& type = graph.type(node.operands[0]);
    if (type.rank() != 2 || !is_wide_integer(type.dtype) ||
        type.shape[node.attrs[0]] > kMostIntegerTerms) {
      return false;
    }
    const Dequantization b(graph, node.operands[0], true);
    return b && is_packed[graph.strip_aliases(b.integers.value)];
  };
  return rewrite(graph, applies, [&](const Node& node, const std::vector<Expr>& x) {
    ir::Builder& builder = x[0].builder();
    const Dequantization b(builder.graph(), x[0].id(), node.attrs[0] == 0);
    const Expr weights = transposed(b.array(builder, b.integers));
    const auto filled = [&](DType dtype, int64_t value, const Dims& shape) {
      return Expr(builder, builder.integer(dtype, value)).expand(shape);
    };
    const Expr sums =
        apply(Prim::QuantizedMatmul,
              {filled(DType::U8, 0, {1, weights.size(0)}), weights, filled(DType::I8, -1, {1, 1})},
              {{DType::I32, {1, weights.size(1)}}},
              ir::QuantizedAttrs{.row_zeros = true, .a_is_zero = true}.pack())[0];
    const ir::Type& type = graph.type(node.result);
    return std::vector{sums.to(type.dtype).reshape(type.shape)};
  });
}

}  // namespace

Graph find_quantized_matmuls(Graph graph) {
  const auto applies = [&](const Node& node) {
    const ir::Type& type = graph.type(node.result);
    return (node.prim == Prim::Matmul || (node.prim == Prim::GroupedMatmul && type.rank() == 2)) &&
           type.dtype != DType::F64 && may_be_dequantized(graph, node.operands[1]);
  };
  if (std::ranges::none_of(graph.nodes, applies)) return graph;
  return reuse_column_sums(
      rewrite(graph, applies, [&](const Node& node, const std::vector<Expr>& x) {
        const ir::Type& type = graph.type(node.result);
        const Expr product = node.prim == Prim::Matmul ? quantized_matmul(type, x, {})
                                                       : quantized_matmul(type, {x[0], x[1]}, x[2]);
        return product ? std::vector{product} : std::vector<Expr>();
      }));
}

}  // namespace tarry::cpu
