#include "ir/expr.h"

#include <algorithm>
#include <stdexcept>

#include "ir/text.h"

namespace tarry::ir {

Expr Expr::constant(double value) const { return {*builder_, builder_->constant(dtype(), value)}; }

Expr Expr::to(DType dtype) const {
  if (dtype == type_.dtype) return *this;
  return {*builder_, builder_->add(Prim::Convert, {id_}, {dtype, shape()})};
}

Expr Expr::reshape(const Dims& shape) const {
  if (product(shape) != numel()) throw std::invalid_argument("reshape changes the size");
  return {*builder_, builder_->reshape(id_, shape)};
}

Expr Expr::expand(const Dims& shape) const {
  if (shape == type_.shape) return *this;
  if (broadcast_shapes(type_.shape, shape) != shape) throw std::invalid_argument("cannot expand");
  const Dims own = row_major_strides(type_.shape);
  Dims strides(shape.size());
  for (int d = 0; d < rank(); ++d) strides[shape.size() - rank() + d] = size(d) == 1 ? 0 : own[d];
  return {*builder_, builder_->view(id_, {shape, strides})};
}

Expr Expr::unexpanded() const {
  const Graph& graph = builder_->graph();
  const Node& node = graph.producer(id_);
  if (node.prim != Prim::View) return *this;
  Strided region = graph.region(node);
  for (int d = 0; d < rank(); ++d) {
    if (region.strides[d] == 0) region.shape[d] = 1;
  }
  return {*builder_, builder_->view(node.operands[0], region, Graph::shift(node))};
}

Expr Expr::permute(const Dims& order) const {
  if (std::ranges::is_sorted(order)) return *this;
  return {*builder_, builder_->view(id_, transposed(shape(), order))};
}

Expr Expr::narrow(int64_t dim, int64_t start, int64_t length) const {
  if (start + length > size(dim)) throw std::invalid_argument("narrow passes the end");
  Strided region{shape(), row_major_strides(shape())};
  region.shape[dim] = length;
  region.offset = start * region.strides[dim];
  return {*builder_, builder_->view(id_, region)};
}

Expr Expr::along(int64_t dim, int rank) const {
  Dims shape(rank, 1);
  shape[dim] = numel();
  return reshape(shape);
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Dims result = a;
  for (size_t d = 0; d < b.size(); ++d) {
    int64_t& extent = result[a.size() - b.size() + d];
    if (extent == 1) extent = b[d];
    if (b[d] != extent && b[d] != 1) {
      throw std::invalid_argument(
          concat("shapes [", join(a, ","), "] and [", join(b, ","), "] do not broadcast"));
    }
  }
  return result;
}

Expr apply(Prim prim, std::initializer_list<Expr> operands) {
  Dims shape;
  for (const Expr& operand : operands) shape = broadcast_shapes(shape, operand.shape());
  ValueIds ids;
  for (const Expr& x : operands) ids.push_back(x.rank() == 0 ? x.id() : x.expand(shape).id());
  const Expr& last = *std::rbegin(operands);
  const DType dtype = is_comparison(prim) ? DType::Bool : last.dtype();
  return {last.builder(), last.builder().add(prim, std::move(ids), {dtype, shape})};
}

std::vector<Expr> apply(Prim prim, const std::vector<Expr>& operands, std::vector<Type> results,
                        Dims attrs) {
  Node node{.prim = prim, .attrs = std::move(attrs)};
  for (const Expr& operand : operands) {
    if (operand) node.operands.push_back(operand.id());
  }
  Builder& builder = operands[0].builder();
  std::vector<Expr> values(results.size());
  ValueId next = builder.add(std::move(node), results);
  for (Expr& value : values) value = {builder, next++};
  return values;
}

Expr fma(const Expr& a, const Expr& b, const Expr& c) {
  return is_float(a.dtype()) ? apply(Prim::Fma, {a, b, c}) : a * b + c;
}

Expr reduce(Prim prim, const Expr& x, Dims dims) {
  dims.erase_if([&](int64_t dim) { return x.size(dim) == 1; });
  std::ranges::sort(dims);
  Type type = x.type();
  for (int64_t dim : dims) type.shape[dim] = 1;
  return apply(prim, {x}, {type}, std::move(dims))[0];
}

Expr mean(const Expr& x, const Dims& dims) {
  const Expr total = sum(x, dims);
  const int64_t count = x.numel() / total.numel();
  return total / static_cast<double>(count);
}

Expr matmul(const Expr& a, const Expr& b, const Expr& bias) {
  Type type = a.type();
  type.shape.back() = b.shape().back();
  return apply(Prim::Matmul, {a, b, bias ? bias.expand(type.shape) : bias}, {type})[0];
}

Expr iota(Builder& builder, int64_t count) {
  return {builder, builder.add(Prim::Iota, {}, {DType::I64, {count}})};
}

Expr gather(const Expr& x, int64_t dim, const Expr& index) {
  Dims shape = x.shape();
  shape[dim] = 1;
  shape = broadcast_shapes(shape, index.shape());
  Dims table = shape;
  table[dim] = x.size(dim);
  return apply(Prim::Gather, {x.expand(table), index.expand(shape)}, {{x.dtype(), shape}},
               {dim})[0];
}

Expr scatter(const Expr& x, int64_t dim, const Expr& index, const Expr& update, Combine combine) {
  return apply(Prim::Scatter, {x, index.expand(update.shape()), update}, {x.type()},
               {dim, static_cast<int64_t>(combine)})[0];
}

Expr paste(const Expr& x, int64_t dim, int64_t start, const Expr& update) {
  Strided region{update.shape(), row_major_strides(x.shape())};
  region.offset = start * region.strides[dim];
  return {x.builder(), x.builder().write(x.id(), update.id(), region)};
}

void check_all(const Expr& ok) {
  ok.builder().check(reduce(Prim::ReduceMin, ok, all_dims(ok.rank())).reshape({}).id());
}

}  // namespace tarry::ir
