// Ops that gather or scatter. Those that take indices check them first.
#include <algorithm>

#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

Expr checked(const Expr& index, int64_t size, bool wraps = false) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32);
  const Expr i = index.to(DType::I64);
  const auto limit = static_cast<double>(size);
  check_all((i >= (wraps ? -limit : 0)) & (i < limit));
  return wraps ? where(i < 0, i + limit, i) : i;
}

// Eager's sums of these round at every step, or saturate.
Expr scatter_add(const Expr& x, int64_t dim, const Expr& index, const Expr& update) {
  require(!is_half(x.dtype()) && x.dtype() != DType::Bool);
  return scatter(x, dim, index, update, ir::Combine::Add);
}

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
  const Expr source = call.tensor(3);
  require(source.rank() == x.rank() && source.size(dim) == index.numel());
  require(add || call.meta(2).scalar_type() == at::kLong);
  call.result(add ? scatter_add(x, dim, index, source * call.number(4, x.dtype()))
                  : scatter(x, dim, index, source, ir::Combine::Replace));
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
  call.result(gather(corner(x, call.tensor(2), dim), dim, checked(call.tensor(2), x.size(dim))));
}

void scatter_elements(Call& call, bool add) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Expr index = checked(call.tensor(2), x.size(dim));
  const Expr source = call.arguments().values[3].isTensor()
                          ? corner(call.tensor(3), index, -1)
                          : call.number(3, x.dtype()).expand(index.shape());
  const Expr reached = corner(x, index, dim);
  call.result(paste(x, 0, 0,
                    add ? scatter_add(reached, dim, index, source)
                        : scatter(reached, dim, index, source, ir::Combine::Replace)));
}

// Advanced indexing, as one index into the middle dimension of a three-dimensional table.
struct Advanced {
  Dims order;  // of the operand's dimensions in the table
  Expr table;
  Expr index;
  Dims picked;  // the shape of `x[indices]`

  explicit Advanced(Call& call) {
    const Expr x = call.tensor(0);
    const std::vector<Expr> indices = call.tensors(1);
    require(std::ssize(indices) <= x.rank());
    for (const at::Tensor* operand : call.arguments().operands) require(operand->numel() > 0);
    Dims indexed;
    Dims others;
    for (int d = 0; d < x.rank(); ++d)
      (d < std::ssize(indices) && indices[d] ? indexed : others).push_back(d);
    require(!indexed.empty());
    for (int64_t d : indexed) {
      const Expr i = checked(indices[d], x.size(d), true);
      index = index ? index * static_cast<double>(x.size(d)) + i : i;
    }
    // As in NumPy, the indices' dimensions stay in place if they were adjacent, and lead otherwise.
    const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
    const int64_t place = adjacent ? indexed.front() : 0;
    order = others;
    order.insert(order.begin() + place, indexed.begin(), indexed.end());
    picked = ir::permuted(x.shape(), others);
    const int64_t before = ir::product({picked.begin(), picked.begin() + place});
    const int64_t after = ir::product(picked) / before;
    picked.insert(picked.begin() + place, index.shape().begin(), index.shape().end());
    table = x.permute(order).reshape({before, x.numel() / before / after, after});
    index = index.along(1, 3);
  }
};

void index(Call& call) {
  // Eager lays the result out after its operands.
  for (const at::Tensor* operand : call.arguments().operands) {
    int64_t last = INT64_MAX;
    for (int d = 0; d < operand->dim(); ++d) {
      if (operand->size(d) > 1 && operand->stride(d) > 0) {
        require(operand->stride(d) <= last);
        last = operand->stride(d);
      }
    }
  }
  const Advanced a(call);
  call.result(gather(a.table, 1, a.index).reshape(a.picked));
}

void index_put(Call& call) {
  const Expr x = call.tensor(0);
  Expr values = call.tensor(2);
  const bool add = call[3].toBool();
  require(values.dtype() == x.dtype());
  if (const std::vector<Expr> indices = call.tensors(1);
      indices.size() == 1 && indices[0] && indices[0].dtype() == DType::Bool) {
    Dims shape = indices[0].shape();
    require(!add && values.rank() == 0 && !shape.empty() && std::ssize(shape) <= x.rank() &&
            std::equal(shape.begin(), shape.end(), x.shape().begin()));
    shape.resize(x.rank(), 1);
    return call.result(where(indices[0].reshape(shape), values, x));
  }
  const Advanced a(call);
  values = values.expand(a.picked).reshape({a.table.size(0), a.index.numel(), a.table.size(2)});
  const Expr table = add ? scatter_add(a.table, 1, a.index, values)
                         : scatter(a.table, 1, a.index, values, ir::Combine::Replace);
  call.result(table.reshape(ir::permuted(x.shape(), a.order)).permute(ir::inverse(a.order)));
}

void flip(Call& call) {
  Expr x = call.tensor(0);
  require(call.meta(0).is_contiguous());
  std::vector<bool> flipped(x.rank());
  for (int64_t given : call[1].toIntVector()) {
    const int64_t dim = c10::maybe_wrap_dim(given, x.rank(), false);
    require(!flipped[dim]);
    flipped[dim] = true;
    const Expr backwards = static_cast<double>(x.size(dim) - 1) - iota(call.builder(), x.size(dim));
    x = gather(x, dim, backwards.along(dim, x.rank()));
  }
  call.result(x);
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
  rules.add("index.Tensor", index);
  rules.add("_index_put_impl_", index_put);
  rules.add("index_add", [](Call& call) { index_update(call, true); });
  rules.add("index_copy", [](Call& call) { index_update(call, false); });
  rules.add("scatter.src", [](Call& call) { scatter_elements(call, false); });
  rules.add("scatter.value", [](Call& call) { scatter_elements(call, false); });
  rules.add("scatter_add", [](Call& call) { scatter_elements(call, true); });
  rules.add("embedding_dense_backward", embedding_backward);
}

}  // namespace tarry::aten
