// Ops that combine or spread elements by indices or masks, and count as they go.
#include <limits>

#include "aten/lowerings/indexing/indices.h"
#include "aten/lowerings/probed.h"

namespace tarry::aten {
namespace {

using ir::Combine;

Expr running_count(const Expr& x) { return apply(Prim::Cumsum, {x}, {x.type()}, {0})[0]; }

Expr identity_of(Combine combine, const Expr& like) {
  if (combine == Combine::Add || combine == Combine::Mul)
    return like.constant(combine == Combine::Mul ? 1 : 0);
  const bool max = combine == Combine::Max;
  if (is_float(like.dtype()))
    return like.constant((max ? -1 : 1) * std::numeric_limits<double>::infinity());
  return {like.builder(),
          like.builder().integer(like.dtype(), max ? lowest(like.dtype()) : highest(like.dtype()))};
}

// `index` broadcasts to `source`.
Expr reduce_into(Expr x, int64_t dim, const Expr& index, const Expr& source, std::string_view how,
                 bool include_self) {
  const Combine combine = how == "prod"   ? Combine::Mul
                          : how == "amax" ? Combine::Max
                          : how == "amin" ? Combine::Min
                                          : Combine::Add;
  require(!is_half(x.dtype()) && x.dtype() != DType::Bool && source.dtype() == x.dtype() &&
          (combine != Combine::Add || how == "sum" || (how == "mean" && is_float(x.dtype()))));
  if (include_self && how != "mean") return scatter(x, dim, index, source, combine);
  // Where an index is expanded, one count serves all the elements that share it.
  Dims indices = index.shape();
  indices[dim] = source.size(dim);
  Dims targets = indices;
  targets[dim] = x.size(dim);
  const Expr identity = identity_of(combine, x);
  const Expr zeros = index.constant(0).expand(targets);
  const Expr counts = scatter(zeros, dim, index, index.constant(1).expand(indices), Combine::Add);
  // Either way takes no longer than the other steps do.
  if (!include_self && x.numel() <= source.numel()) {
    x = where(counts > 0, identity, x);
  } else if (!include_self) {
    x = scatter(x, dim, index, identity.expand(source.shape()), Combine::Replace);
  }
  Expr total = scatter(x, dim, index, source, combine);
  if (how != "mean") return total;
  return total / (include_self ? counts + 1 : maximum(counts, 1)).to(x.dtype());
}

void scatter_reduce(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Dims shape = call.tensor(2).shape();
  Expr source = call.tensor(3);
  Expr reached = x;
  require(std::ssize(shape) == x.rank() && source.rank() == x.rank() &&
          call.meta(2).scalar_type() == at::kLong);
  for (int d = 0; d < x.rank(); ++d) {
    source = source.narrow(d, 0, shape[d]);
    if (d != dim) reached = reached.narrow(d, 0, shape[d]);
  }
  const Expr index = checked(call.distinct(2), x.size(dim));
  call.result(paste(
      x, 0, 0, reduce_into(reached, dim, index, source, call[4].toStringView(), call[5].toBool())));
}

void index_reduce(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Expr index = call.tensor(2);
  const Expr source = call.tensor(3);
  Dims shape = x.shape();
  shape[dim] = index.numel();
  require(index.rank() <= 1 && source.shape() == shape && call[4].toStringView() != "sum");
  call.result(reduce_into(x, dim, checked(index, x.size(dim)).along(dim, x.rank()), source,
                          call[4].toStringView(), call[5].toBool()));
}

Expr roll(Call& call, const Meta&) {
  const Dims shifts = call[1].toIntVector();
  const Dims dims = call[2].toIntVector();
  const Expr given = call.tensor(0);
  require(given.rank() > 0 && given.numel() > 0);
  Expr x = dims.empty() ? given.reshape({given.numel()}) : given;
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t dim = dims.empty() ? 0 : (dims[i] + x.rank()) % x.rank();
    const int64_t size = x.size(dim);
    const int64_t shift = (shifts[i] % size + size) % size;
    if (shift == 0) continue;
    const Expr blank(call.builder(), call.builder().add(Prim::Undefined, {}, x.type()));
    x = paste(paste(blank, dim, 0, x.narrow(dim, size - shift, shift)), dim, shift,
              x.narrow(dim, 0, size - shift));
  }
  return x.reshape(given.shape());
}

void index_fill(Call& call) {
  const Expr x = call.tensor(0);
  const int64_t dim = call.dim(1, x.rank());
  const Expr given = call.tensor(2);
  require(given.rank() <= 1 && given.dtype() == DType::I64);
  const Expr index = checked(given, x.size(dim), true);
  Dims shape = x.shape();
  shape[dim] = index.numel();
  call.result(scatter(x, dim, index.along(dim, x.rank()), call.number(3, x.dtype()).expand(shape),
                      Combine::Replace));
}

void masked_scatter(Call& call) {
  const Expr x = call.tensor(0);
  const Expr source = call.tensor(2);
  require(call.tensor(1).dtype() == DType::Bool && source.dtype() == x.dtype());
  const Expr mask = call.tensor(1).expand(x.shape());
  const Expr taken = running_count(mask.reshape({x.numel()}).to(DType::I64));
  check_all(taken.narrow(0, x.numel() - 1, 1) <= static_cast<double>(source.numel()));
  const Expr values = gather(source.reshape({source.numel()}), 0, maximum(taken - 1, 0));
  call.result(where(mask, values.reshape(x.shape()), x));
}

// The results after the first are for the backward pass: each index's bag, each bag's size, and for
// a maximum where it came from.
std::vector<Expr> embedding_bag(Call& call, const Layouts& layouts) {
  constexpr int64_t kMean = 1;
  constexpr int64_t kMax = 2;
  ir::Builder& builder = call.builder();
  const Expr table = floats(call, 0).widen();
  require(call.meta(1).dim() == 1);
  const Expr index = checked(call.tensor(1), table.size(0));
  const Expr offsets = checked(call.tensor(2), index.numel() + 1);
  const int64_t mode = call[4].toInt();
  const Dims& shape = layouts[0]->sizes;
  const Expr zero = call.constant(DType::I64, 0);
  const Expr one = call.constant(DType::I64, 1);
  const int64_t last = offsets.numel() - 1;
  check_all(eq(offsets.narrow(0, 0, 1), 0));
  if (last > 0) check_all(offsets.narrow(0, 0, last) <= offsets.narrow(0, 1, last));
  const Expr bag = running_count(scatter(zero.expand(index.shape()), 0, offsets,
                                         one.expand(offsets.shape()), Combine::Add)) -
                   1;
  const Expr counted = where(eq(index, static_cast<double>(call[8].toInt())), -1, bag);
  const Expr sizes =
      scatter(zero.expand({shape[0]}), 0, counted, one.expand(index.shape()), Combine::Add);
  Expr rows = gather(table, 0, index.along(0, 2));
  if (call.has(6)) rows = rows * call.tensor(6).widen().along(0, 2);

  const Expr into = counted.along(0, 2);
  const Combine combine = mode == kMax ? Combine::Max : Combine::Add;
  Expr out = scatter(identity_of(combine, rows).expand(shape), 0, into, rows, combine);
  if (mode == kMean) out = out / maximum(sizes, 1).to(out.dtype()).along(0, 2);
  const auto padded = [&](const Expr& x, int i) {
    const int64_t count = ir::product(layouts[i]->sizes);
    return count <= x.numel() ? x.narrow(0, 0, std::max<int64_t>(count, 1))
                              : paste(zero.expand({count}), 0, 0, x);
  };
  const Expr saved = mode == kMean ? sizes : sizes * 0;
  if (mode != kMax) return {out, bag, padded(saved, 2), padded(saved, 3)};
  const auto count = static_cast<double>(index.numel());
  const Expr winners =
      where(eq(rows, gather(out, 0, into)), iota(builder, index.numel()).along(0, 2), count);
  const Expr first = scatter(zero.constant(count).expand(shape), 0, into, winners, Combine::Min);
  const Expr filled = sizes.along(0, 2) > 0;
  return {where(filled, out, 0), bag, padded(sizes, 2),
          where(filled, gather(index.along(0, 2), 0, first), 0)};
}

// Eager takes the range from the values if it is given an empty one, as by default.
void histc(Call& call) {
  const Expr x = floats(call, 0).along(0, 1);
  const int64_t bins = call[1].toInt();
  require(!is_half(x.dtype()) && bins > 0);
  call.require_nonzero(3, x.dtype());
  const Expr low = call.number(2, x.dtype());
  const Expr high = call.number(3, x.dtype());
  check_all((low < high) & (high - low < std::numeric_limits<double>::infinity()));
  const auto count = static_cast<double>(bins);
  const Expr bin = minimum(((x - low) * count / (high - low)).to(DType::I64), count - 1);
  const Expr index = where((x >= low) & (x <= high), bin, -1);
  call.result(scatter(x.constant(0).expand({bins}), 0, index, x.constant(1).expand(x.shape()),
                      Combine::Add));
}

}  // namespace

void add_scatters(Rules& rules) {
  rules.add("histc", histc);
  rules.add("roll", probed(roll));
  rules.add("scatter_reduce.two", scatter_reduce);
  rules.add("index_reduce", index_reduce);
  rules.add("index_fill_.int_Scalar", index_fill);
  rules.add("masked_scatter_", masked_scatter);
  rules.add("_embedding_bag", probed(embedding_bag));
  rules.add("_embedding_bag_forward_only", probed(embedding_bag));
}

}  // namespace tarry::aten
