// Sorting, and what is made of it.
#include "aten/lowerings/probed.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

std::vector<Expr> sorted(const Expr& x, const ir::SortAttrs& attrs, int64_t count) {
  Dims shape = x.shape();
  shape[attrs.dim] = count;
  return apply(Prim::Sort, {x}, {{x.dtype(), shape}, {DType::I64, shape}}, attrs.pack());
}

std::vector<Expr> sort(Call& call, const Layouts&) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(2, x.rank());
  return sorted(x, {dim, call[3].toBool(), false, call.has(1) && call[1].toBool()}, x.size(dim));
}

void topk(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(2, x.rank());
  const int64_t count = call[1].toInt();
  require(count > 0 && count <= x.size(dim) && x.dtype() != DType::Bool);
  for (const Expr& result : sorted(x, {dim, call[3].toBool(), true, call[4].toBool()}, count))
    call.result(result);
}

// By bisection, with as many rounds as the length takes.
Expr searchsorted(Call& call, const Meta& result) {
  const Expr sequence = call.tensor(0).widen();
  const Expr given = call.tensor(1).widen();
  require(!call.has(5) && sequence.dtype() == given.dtype() &&
          call.meta(0).scalar_type() == call.meta(1).scalar_type());
  const bool right = call[3].toBool() || (call.has(4) && call[4].toStringView() == "right");
  const int64_t length = sequence.size(-1);
  const Expr rows = sequence.reshape({sequence.numel() / length, length});
  const Expr values = given.reshape({rows.size(0), given.numel() / rows.size(0)});
  Expr low = call.constant(DType::I64, 0).expand(values.shape());
  Expr high = low + static_cast<double>(length);
  for (int64_t left = length; left > 0; left /= 2) {
    const Expr middle = (low + high) / 2;
    const Expr pivot = gather(rows, 1, middle);
    const Expr is_before = ~(right ? pivot > values : pivot >= values) & (low < high);
    low = where(is_before, middle + 1, low);
    high = where(is_before, high, middle);
  }
  return low.reshape(result.sizes);
}

}  // namespace

void add_sorting(Rules& rules) {
  rules.add("sort.stable", probed(sort));
  rules.add("searchsorted.Tensor", probed(searchsorted));
  rules.add("topk", topk);
}

}  // namespace tarry::aten
