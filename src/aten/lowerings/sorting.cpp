// Sorting, and what is made of it.
#include <ATen/ops/result_type.h>

#include <cmath>
#include <limits>

#include "aten/fused/mark_least.h"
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

void mark_least(Call& call) {
  const Expr keys = call.tensor(0);
  require(describes_mark_least(call.meta(0), call.meta(1), call.meta(2)));
  call.result(apply(Prim::MarkLeast, {keys, call.tensor(1), call.tensor(2)},
                    {{DType::Bool, keys.shape()}})[0]);
}

// Where each of a row of `values` would go in its row of `rows`, in as many rounds as that takes.
Expr bisect(const Expr& rows, const Expr& values, bool right) {
  Expr low = Expr(rows.builder(), rows.builder().integer(DType::I64, 0)).expand(values.shape());
  Expr high = low + static_cast<double>(rows.size(1));
  for (int64_t left = rows.size(1); left > 0; left /= 2) {
    const Expr middle = (low + high) / 2;
    const Expr pivot = gather(rows, 1, middle);
    const Expr is_before = ~(right ? pivot > values : pivot >= values) & (low < high);
    low = where(is_before, middle + 1, low);
    high = where(is_before, high, middle);
  }
  return low;
}

Expr searchsorted(Call& call, const Meta& result) {
  const Expr sequence = call.tensor(0).widen();
  const Expr given = call.tensor(1).widen();
  require(!call.has(5) && sequence.dtype() == given.dtype() &&
          call.meta(0).scalar_type() == call.meta(1).scalar_type());
  const bool right = call[3].toBool() || (call.has(4) && call[4].toStringView() == "right");
  const int64_t length = sequence.size(-1);
  const Expr rows = sequence.reshape({sequence.numel() / length, length});
  return bisect(rows, given.reshape({rows.size(0), given.numel() / rows.size(0)}), right)
      .reshape(result.sizes);
}

void isin(Call& call) {
  const DType dtype = known(at::result_type(call.meta(0), call.meta(1)));
  const Expr given = call.tensor(0);
  require(given.dtype() != DType::Bool && call.tensor(1).dtype() != DType::Bool);
  const Expr values = given.to(dtype).widen().along(1, 2);
  Expr tests = call.tensor(1).to(dtype).widen().along(0, 2);
  Expr found;
  // Up to here eager compares every pair too.
  if (static_cast<double>(tests.numel() + 1) <= 10 * std::pow(given.numel(), 0.145)) {
    found = reduce(Prim::ReduceMax, eq(values, tests), {0});
  } else {
    // A false promise that they are unique changes eager's result.
    require(!call[2].toBool());
    tests = sorted(tests.along(1, 2), {1}, tests.numel())[0];
    // NaN is sorted last, and must compare so.
    const Expr ordered = is_float(dtype)
                             ? where(isnan(tests), std::numeric_limits<double>::infinity(), tests)
                             : tests;
    found = eq(values, gather(tests, 1, bisect(ordered, values, false)));
  }
  call.result((call[3].toBool() ? ~found : found).reshape(given.shape()));
}

}  // namespace

void add_sorting(Rules& rules) {
  rules.add("sort.stable", probed(sort));
  rules.add("searchsorted.Tensor", probed(searchsorted));
  rules.add("topk", topk);
  rules.add("tarry::mark_least", mark_least);
  rules.add("isin.Tensor_Tensor", isin);
}

}  // namespace tarry::aten
