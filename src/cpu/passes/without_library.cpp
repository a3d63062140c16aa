#include "cpu/passes/passes.h"

#include <limits>

#include "cpu/passes/rewrite.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::DType;
using ir::Expr;
using ir::Node;
using ir::Prim;

bool is_contiguous(const ir::Graph& graph, ir::ValueId x) {
  return ir::Strided{graph.type(x).shape, strides_of(graph, x)}.is_contiguous();
}

// A routine reads a view where it lies. A choice that the builder cannot see through is stored.
Expr contiguous(const Expr& x) {
  if (is_contiguous(x.builder().graph(), x.id())) return x;
  return where(iota(x.builder(), x.numel()).reshape(x.shape()) >= 0, x, 0);
}

Expr in_a_wide_dtype(const Expr& x) { return is_float(x.dtype()) ? x.widen() : x.to(DType::I64); }

std::vector<Expr> sort_rows(const Node& node, const Expr& x, const Dims& shape) {
  ir::SortAttrs attrs = ir::SortAttrs::unpack(node.attrs);
  Dims order = ir::all_dims(x.rank());
  std::swap(order[attrs.dim], order.back());
  attrs.dim = x.rank() - 1;
  const Expr rows = contiguous(in_a_wide_dtype(x.permute(order)));
  const Dims sorted = ir::permuted(shape, order);
  const std::vector<Expr> results =
      apply(Prim::Sort, {rows}, {{rows.dtype(), sorted}, {DType::I64, sorted}}, attrs.pack());
  return {results[0].to(x.dtype()).permute(order), results[1].permute(order)};
}

// A reduction over the windows of a padded copy, which is laid out as the result is.
Expr window_maxima(const Node& node, const Expr& x, const ir::Type& result) {
  const auto w = ir::WindowAttrs::unpack(node.attrs);
  const Dims order = w.order(x.rank());
  const Dims shape = ir::permuted(result.shape, ir::inverse(order));
  Dims padded = x.shape();
  for (size_t d = 0; d < w.size.size(); ++d)
    padded[d + 2] += 2 * w.padding[d] + (w.ceil_mode ? w.stride[d] : 0);
  const Dims strides = ir::laid_out(padded, order).strides;
  Dims steps = strides;
  int64_t margin = 0;
  for (size_t d = 0; d < w.size.size(); ++d) {
    steps[d + 2] *= w.stride[d];
    margin += w.padding[d] * strides[d + 2];
  }
  ir::Strided windows{ir::permuted(shape, order), ir::permuted(steps, order)};
  Dims taps;
  for (size_t d = 0; d < w.size.size(); ++d) {
    taps.push_back(std::ssize(windows.shape));
    windows.shape.push_back(w.size[d]);
    windows.strides.push_back(w.dilation[d] * strides[d + 2]);
  }
  ir::Builder& builder = x.builder();
  const Expr lowest = x.constant(-std::numeric_limits<double>::infinity());
  const ir::ValueId canvas =
      builder.write(lowest.expand(ir::permuted(padded, order)).id(), x.permute(order).id(),
                    {ir::permuted(x.shape(), order), ir::permuted(strides, order), margin});
  const Expr terms(builder, builder.view(canvas, windows));
  return reduce(Prim::ReduceMax, terms.widen(), taps).reshape(result.shape).to(result.dtype);
}

}  // namespace

ir::Graph avoid_the_library(ir::Graph graph) {
  std::vector<bool> is_used(graph.values.size());
  for (const ir::ValueId output : graph.outputs) is_used[output] = true;
  for (const Node& node : graph.nodes) {
    for (const ir::ValueId operand : node.operands) is_used[operand] = true;
  }
  const auto applies = [&](const Node& node) {
    const bool has_odd_bias = node.operands.size() == 3 &&
                              graph.type(node.operands[2]).rank() > 0 &&
                              strides_of(graph, node.operands[2]).back() != 1;
    switch (node.prim) {
      case Prim::Sort:
      case Prim::Cumsum: return true;
      case Prim::MaxPool: return !is_used[node.result + 1];
      case Prim::Convolution: return has_odd_bias;
      case Prim::Matmul: return has_odd_bias && strides_of(graph, node.operands[2]).back() != 0;
      default: return false;
    }
  };
  return rewrite(graph, applies, [&](const Node& node, std::vector<Expr> x) -> std::vector<Expr> {
    const ir::Type& type = graph.type(node.result);
    if (node.prim == Prim::Sort) return sort_rows(node, x[0], type.shape);
    if (node.prim == Prim::Cumsum) {
      const Expr terms = contiguous(in_a_wide_dtype(x[0]));
      return {apply(Prim::Cumsum, {terms}, {terms.type()}, node.attrs)[0].to(type.dtype)};
    }
    if (node.prim == Prim::MaxPool) {
      const Expr maxima = window_maxima(node, x[0], type);
      return {maxima, maxima.to(DType::I64)};  // nothing uses the indices
    }
    x[2] = contiguous(x[2]);
    return apply(node.prim, x, {type}, node.attrs);
  });
}

}  // namespace tarry::cpu
