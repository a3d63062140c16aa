// Ops that gather or scatter along one dimension. Those that take indices check them first.
#include "aten/lowerings/indexing/indices.h"

namespace tarry::aten {
namespace {

Expr vector_of_indices(Call& call, const Expr& x, int64_t dim) {
  require(call.meta(2).dim() <= 1);
  return checked(call.tensor(2), x.size(dim)).along(dim, x.rank());
}

void index_select(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  call.result(gather(x, dim, vector_of_indices(call, x, dim)));
}

void index_update(Call& call, bool add) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Expr index = vector_of_indices(call, x, dim);
  Expr source = call.tensor(3);
  require(source.rank() == x.rank() && source.size(dim) == index.numel() &&
          source.dtype() == x.dtype());
  require(add || call.meta(2).scalar_type() == at::kLong);
  if (add) source = (source.widen() * call.number(4, x.dtype()).widen()).to(x.dtype());
  call.result(add ? scatter_add(x, dim, index, source)
                  : scatter(x, dim, index, source, ir::Combine::Replace));
}

// An index for each element, which is often one for each row, expanded.
Expr index_of_elements(Call& call, int64_t size) {
  return checked(call.distinct(2), size).expand(call.tensor(2).shape());
}

// The leading part of `x` that has the shape of `index`, but for dimension `except`.
Expr corner(Expr x, const Expr& index, int64_t except) {
  require(x.rank() == index.rank());
  for (int d = 0; d < x.rank(); ++d) {
    if (d != except) x = x.narrow(d, 0, index.size(d));
  }
  return x;
}

void gather_elements(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  call.result(gather(corner(x, call.tensor(2), dim), dim, index_of_elements(call, x.size(dim))));
}

void scatter_elements(Call& call, bool add) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Expr index = index_of_elements(call, x.size(dim));
  // Eager may sum whole rows of 16-bit floats in float32.
  require(!add || !is_half(x.dtype()) || call.distinct(2).numel() == index.numel());
  const Expr source = call.arguments().values[3].isTensor()
                          ? corner(call.tensor(3), index, -1)
                          : call.number(3, x.dtype()).expand(index.shape());
  const Expr reached = corner(x, index, dim);
  call.result(paste(x, 0, 0,
                    add ? scatter_add(reached, dim, index, source)
                        : scatter(reached, dim, index, source, ir::Combine::Replace)));
}

void flip(Call& call) {
  Expr x = call.tensor(0);
  std::vector<bool> flipped(x.rank());
  for (int64_t given : call[1].toIntVector()) {
    const int64_t dim = c10::maybe_wrap_dim(given, x.rank(), false);
    require(!flipped[dim]);
    flipped[dim] = true;
    const Expr backwards = static_cast<double>(x.size(dim) - 1) - iota(call.builder(), x.size(dim));
    x = gather(x, dim, backwards.along(dim, x.rank()));
  }
  call.result(x, strides_like(call.meta(0)));
}

// Eager skips indices that are out of range here, as a scatter does.
void embedding_backward(Call& call) {
  const Expr grad = call.tensor(0);
  const Expr given = call.tensor(1);
  require(!call[4].toBool() && grad.rank() > 0 && call[2].toInt() > 0 && is_float(grad.dtype()));
  require(given.dtype() == DType::I64 || given.dtype() == DType::I32);
  const Expr index = given.to(DType::I64).along(0, 2);
  const Expr zeros = grad.constant(0).expand({call[2].toInt(), grad.size(-1)});
  const Expr kept = where(eq(index, static_cast<double>(call[3].toInt())), -1, index);
  call.result(scatter_add(zeros, 0, kept, grad.reshape({index.numel(), grad.size(-1)})));
}

}  // namespace

void add_indexing(Rules& rules) {
  rules.add("index_select", index_select);
  rules.add("gather", gather_elements);
  rules.add("flip", flip);
  rules.add("index_add", [](Call& call) { index_update(call, true); });
  rules.add("index_copy", [](Call& call) { index_update(call, false); });
  rules.add("scatter.src", [](Call& call) { scatter_elements(call, false); });
  rules.add("scatter.value", [](Call& call) { scatter_elements(call, false); });
  rules.add("scatter_add", [](Call& call) { scatter_elements(call, true); });
  rules.add("embedding_dense_backward", embedding_backward);
}

}  // namespace tarry::aten
