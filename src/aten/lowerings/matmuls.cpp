#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

Expr product_of(const Expr& a, const Expr& b, int rank) {
  require(is_float(a.dtype()) && a.rank() == rank && b.rank() == rank);
  return matmul(a, b);
}

// beta * bias + alpha * (a @ b), where a beta of 0 ignores even NaN.
Expr scaled_product(Call& call, const Expr& bias, const Expr& a, const Expr& b, int rank) {
  const double beta = call[3].toScalar().toDouble();
  const double alpha = call[4].toScalar().toDouble();
  const Expr product = product_of(a, b, rank);
  const Expr addend = bias.expand(product.shape());
  require(bias.dtype() == a.dtype() && alpha != 0);
  if (alpha == 1 && (beta == 0 || beta == 1)) return beta == 0 ? product : matmul(a, b, addend);
  require(!is_half(a.dtype()));
  return beta == 0 ? product * alpha : product * alpha + addend * beta;
}

void addmv(Call& call) {
  const Expr vector = call.tensor(2);
  require(vector.rank() == 1 && call.meta(0).dim() <= 1);
  const Expr column =
      scaled_product(call, call.tensor(0).along(0, 2), call.tensor(1), vector.along(0, 2), 2);
  call.result(column.reshape({column.numel()}));
}

void dot(Call& call) {
  const Expr a = call.tensor(0);
  require(a.rank() == 1 && a.type() == call.tensor(1).type());
  call.result(sum(a.widen() * call.tensor(1).widen(), {0}).to(a.dtype()).reshape({}));
}

}  // namespace

void add_matmuls(Rules& rules) {
  const std::vector<std::string> scales{"beta", "alpha"};
  for (const int rank : {2, 3}) {
    rules.add(rank == 2 ? "mm" : "bmm",
              [rank](Call& c) { c.result(product_of(c.tensor(0), c.tensor(1), rank)); });
    const auto with_bias = [rank](Call& c) {
      c.result(scaled_product(c, c.tensor(0), c.tensor(1), c.tensor(2), rank));
    };
    rules.add(rank == 2 ? "addmm" : "baddbmm", {with_bias, scales});
  }
  rules.add("addmv", {addmv, scales});
  rules.add("dot", dot);
}

}  // namespace tarry::aten
