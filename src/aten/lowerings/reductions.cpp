// Reductions and scans.
#include <algorithm>
#include <cmath>

#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

// Which dimensions a call reduces, and the shape of its result.
struct Reduced {
  Dims dims;
  Dims shape;

  // `dim_at` and `keep_at` are places in the schema, or -1. No dimensions means all of them.
  Reduced(const Call& call, int dim_at, int keep_at) {
    const Dims operand = call.meta(0).sizes().vec();
    const int rank = static_cast<int>(operand.size());
    if (dim_at >= 0 && call.has(dim_at))
      dims = call[dim_at].isInt() ? Dims{call[dim_at].toInt()} : call[dim_at].toIntVector();
    for (int64_t& dim : dims) dim = c10::maybe_wrap_dim(dim, rank);
    std::ranges::sort(dims);
    require(std::ranges::adjacent_find(dims) == dims.end());
    if (dims.empty() || rank == 0) dims = ir::all_dims(rank);
    for (int d = 0; d < rank; ++d) {
      if (std::ranges::count(dims, d) == 0) {
        shape.push_back(operand[d]);
      } else if (keep_at >= 0 && call[keep_at].toBool()) {
        shape.push_back(1);
      }
    }
  }
};

// The operand in the dtype of the result, which is wide for integers unless the call names one.
Expr accumulated(Call& call, int dtype_at) {
  const Expr x = call.tensor(0);
  if (call.has(dtype_at)) return x.to(known(call[dtype_at].toScalarType()));
  return is_float(x.dtype()) ? x : x.to(DType::I64);
}

void fold(Call& call, Prim prim, const Reduced& r, int dtype_at) {
  if (call.meta(0).numel() == 0 && call.meta(0).is_floating_point() && !call.has(dtype_at)) {
    require(ir::product(r.shape) > 0);
    const Expr identity =
        call.constant(known(call.meta(0).scalar_type()), prim == Prim::ReduceSum ? 0 : 1);
    return call.result(identity.expand(r.shape));
  }
  const Expr x = accumulated(call, dtype_at);
  call.result(reduce(prim, x.widen(), r.dims).to(x.dtype()).reshape(r.shape));
}

void average(Call& call) {
  const Reduced r(call, 1, 2);
  const Expr x = accumulated(call, 3);
  require(is_float(x.dtype()));
  // For a half result, eager sums the operand as it is.
  const Expr terms = is_half(x.dtype()) ? call.tensor(0).to(DType::F32) : x;
  call.result(mean(terms, r.dims).to(x.dtype()).reshape(r.shape));
}

void extreme(Call& call, Prim prim, const Reduced& r) {
  const Expr x = call.tensor(0);
  call.result(reduce(prim, x.widen(), r.dims).to(x.dtype()).reshape(r.shape));
}

// The first NaN, or else the first extreme value.
void position_of_extreme(Call& call, Prim prim, const Reduced& r) {
  const Expr x = call.tensor(0).widen();
  Dims along(x.rank(), 1);
  for (int64_t dim : r.dims) along[dim] = x.size(dim);
  const int64_t count = ir::product(along);
  const Expr positions = iota(call.builder(), count).reshape(along);
  const Expr hit = eq(x, reduce(prim, x, r.dims)) | isnan(x);
  call.result(reduce(Prim::ReduceMin, where(hit, positions, static_cast<double>(count)), r.dims)
                  .reshape(r.shape));
}

void quantify(Call& call, Prim prim, const Reduced& r) {
  const Expr x = call.tensor(0);
  const DType dtype = x.dtype() == DType::U8 ? DType::U8 : DType::Bool;
  call.result(reduce(prim, x.to(DType::Bool), r.dims).to(dtype).reshape(r.shape));
}

void vector_norm(Call& call) {
  const Reduced r(call, 2, 3);
  const double order = call[1].toScalar().toDouble();
  const Expr given = call.tensor(0);
  const Expr x = accumulated(call, 4);
  require(is_float(given.dtype()) &&
          (x.dtype() == given.dtype() || size_of(x.dtype()) > size_of(given.dtype())));
  require(is_float(x.dtype()) && (order == 1 || order == 2 || std::isinf(order)));
  const Expr a = abs(x.widen());
  Expr norm = sum(a, r.dims);
  if (order == 2 && norm.numel() < a.numel()) norm = sqrt(sum(a * a, r.dims));
  if (std::isinf(order)) norm = reduce(order > 0 ? Prim::ReduceMax : Prim::ReduceMin, a, r.dims);
  call.result(norm.to(x.dtype()).reshape(r.shape));
}

void variance(Call& call, bool root, bool with_mean) {
  const Reduced r(call, 1, 3);
  const Expr x = call.tensor(0);
  const Expr wide = x.to(accurate_type(x.dtype()));
  const Expr centre = mean(wide, r.dims);
  const int64_t count = x.numel() / centre.numel();
  const double freedom =
      static_cast<double>(count) - (call.has(2) ? call[2].toScalar().toDouble() : 1);
  require(is_float(x.dtype()) && freedom > 0);
  const Expr spread = sum((wide - centre) * (wide - centre), r.dims) / freedom;
  call.result((root ? sqrt(spread) : spread).to(x.dtype()).reshape(r.shape));
  if (with_mean) call.result(centre.to(x.dtype()).reshape(r.shape));
}

void cumsum(Call& call) {
  const Expr x = accumulated(call, 2);
  require(x.dtype() != DType::Bool);
  call.result(apply(Prim::Cumsum, {x}, {x.type()}, {call.dim(1, x.rank())})[0]);
}

// See aten/record/random.cpp. Doubles keep the share of an unlikely category.
void categorical(Call& call) {
  const Expr weights = call.tensor(0).to(DType::F64);
  const int64_t last = weights.rank() - 1;
  const Expr running = apply(Prim::Cumsum, {weights}, {weights.type()}, {last})[0];
  const Expr total = running.narrow(last, weights.size(last) - 1, 1);
  check_all((weights >= 0) & (total > 0) & (total < std::numeric_limits<double>::infinity()));
  const Expr is_passed = (running <= call.tensor(1) * total) & (running < total);
  call.result(sum(is_passed.to(DType::I32), {last}).to(DType::I64));
}

}  // namespace

void add_reductions(Rules& rules) {
  rules.add("sum.dim_IntList", [](Call& c) { fold(c, Prim::ReduceSum, {c, 1, 2}, 3); });
  rules.add("prod", [](Call& c) { fold(c, Prim::ReduceProd, {c, -1, -1}, 1); });
  rules.add("prod.dim_int", [](Call& c) { fold(c, Prim::ReduceProd, {c, 1, 2}, 3); });
  rules.add("mean.dim", average);
  rules.add("linalg_vector_norm", {vector_norm, {"ord"}});
  rules.add("cumsum", cumsum);
  rules.add("tarry::categorical", categorical);
  for (const bool root : {false, true}) {
    const std::string name = root ? "std" : "var";
    rules.add(name + ".correction",
              {[root](Call& c) { variance(c, root, false); }, {"correction"}});
    rules.add(name + "_mean.correction",
              {[root](Call& c) { variance(c, root, true); }, {"correction"}});
  }
  for (const Prim prim : {Prim::ReduceMax, Prim::ReduceMin}) {
    const std::string name(info(combiner(prim)).name);
    rules.add(name, [prim](Call& c) { extreme(c, prim, {c, -1, -1}); });
    rules.add("a" + name, [prim](Call& c) { extreme(c, prim, {c, 1, 2}); });
    rules.add("arg" + name, [prim](Call& c) {
      require(c.meta(0).scalar_type() != at::kBool);
      position_of_extreme(c, prim, {c, 1, 2});
    });
    rules.add(name + ".dim", [prim](Call& c) {
      extreme(c, prim, {c, 1, 2});
      position_of_extreme(c, prim, {c, 1, 2});
    });

    const std::string quantifier = prim == Prim::ReduceMax ? "any" : "all";
    rules.add(quantifier, [prim](Call& c) { quantify(c, prim, {c, -1, -1}); });
    rules.add(quantifier + ".dim", [prim](Call& c) { quantify(c, prim, {c, 1, 2}); });
    rules.add(quantifier + ".dims", [prim](Call& c) {
      require(!c.has(1) || !c[1].toListRef().empty());  // here alone, no dimensions means none
      quantify(c, prim, {c, 1, 2});
    });
  }
}

}  // namespace tarry::aten
