// Ops that fill, copy or assemble tensors.
#include <algorithm>
#include <cmath>

#include "aten/record/lowering.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

void copy(Call& call) {
  const Expr self = call.tensor(0);
  const Dims order = ir::memory_order(call.meta(0).strides().vec());
  const Expr source = call.tensor(1).expand(self.shape()).permute(order);
  call.result(source.to(self.dtype()).permute(ir::inverse(order)));
}

void fill_with(Call& call, const Expr& value) { call.result(value.expand(call.tensor(0).shape())); }

void fill(Call& call) {
  const DType dtype = call.tensor(0).dtype();
  require(call.is_scalar(1) || call.meta(1).dim() == 0);
  fill_with(call, call.is_scalar(1) ? call.number(1, dtype) : call.tensor(1).to(dtype));
}

void arange(Call& call) {
  const DType dtype = known(call.meta(3).scalar_type());
  const auto bound = [&](int i) { return call[i].toScalar().toDouble(); };
  const double count = std::ceil((bound(1) - bound(0)) / bound(2));
  require(dtype != DType::Bool && count >= 1 && count < 0x1p53);
  for (int i = 0; i < 3; ++i)
    require(is_float(dtype) || (call[i].isInt() && std::abs(bound(i)) < 0x1p52));
  const auto is_whole = [&](int i) {
    return bound(i) == std::trunc(bound(i)) && std::abs(bound(i)) < 0x1p52;
  };
  // Whole numbers need no doubles, unless the first is -0.
  const bool counts =
      is_whole(0) && is_whole(1) && is_whole(2) && (bound(0) != 0 || !std::signbit(bound(0)));
  const Expr steps = iota(call.builder(), static_cast<int64_t>(count))
                         .to(counts ? DType::I64 : accurate_type(dtype));
  call.result((steps * bound(2) + bound(0)).to(dtype));
}

void cat(Call& call) {
  const std::vector<at::Tensor> metas = call.arguments().values[0].toTensorVector();
  std::vector<Expr> parts = call.tensors(0);
  const auto first = std::ranges::find_if(parts, [](const Expr& part) { return bool(part); });
  require(first != parts.end());
  const int rank = first->rank();
  const int64_t dim = call.dim(1, rank);

  Dims shape = first->shape();
  shape[dim] = 0;
  at::ScalarType dtype = metas[0].scalar_type();
  bool channels_last = true;
  for (const at::Tensor& meta : metas) {
    dtype = c10::promoteTypes(dtype, meta.scalar_type());
    channels_last &= meta.suggest_memory_format() != at::MemoryFormat::Contiguous;
    if (meta.dim() == 1 && meta.numel() == 0) continue;  // goes with any shape
    require(meta.dim() == rank);
    for (int d = 0; d < rank; ++d) require(d == dim || meta.size(d) == shape[d]);
    shape[dim] += meta.size(dim);
  }
  const Dims order = ir::WindowAttrs{.channels_last = channels_last}.order(rank);
  const int64_t axis = ir::inverse(order)[dim];
  Expr whole(call.builder(),
             call.builder().add(Prim::Undefined, {}, {known(dtype), ir::permuted(shape, order)}));
  int64_t start = 0;
  for (const Expr& part : parts) {
    if (!part) continue;
    whole = paste(whole, axis, start, part.permute(order).to(whole.dtype()));
    start += part.size(dim);
  }
  call.result_in_order(whole, order);
}

void triangle(Call& call, bool upper) {
  const Expr x = call.tensor(0);
  const int64_t diagonal = call[1].toInt();
  require(x.rank() >= 2 && std::abs(static_cast<double>(diagonal)) < 0x1p53);
  const Expr above =
      iota(call.builder(), x.size(-1)) - iota(call.builder(), x.size(-2)).along(0, 2);
  const auto edge = static_cast<double>(diagonal);
  call.result(where(upper ? above >= edge : above <= edge, x, 0));
}

// Each half counts from its own end, as in eager, so that both ends are exact.
Expr evenly_spaced(Call& call, int out_at) {
  const DType dtype = known(call.meta(out_at).scalar_type());
  const int64_t count = call[2].toInt();
  require(count > 1 && is_float(dtype) && !is_half(dtype));
  const Expr start = call.number(0, dtype);
  const Expr end = call.number(1, dtype);
  const Expr step = (end - start) / static_cast<double>(count - 1);
  const Expr i = iota(call.builder(), count);
  return where(i + i < static_cast<double>(count - 1), start + step * i.to(dtype),
               end - step * (static_cast<double>(count - 1) - i).to(dtype));
}

void eye(Call& call) {
  require(call[0].toInt() > 0 && call[1].toInt() > 0);
  const Expr rows = iota(call.builder(), call[0].toInt()).along(0, 2);
  call.result(
      eq(rows, iota(call.builder(), call[1].toInt())).to(known(call.meta(2).scalar_type())));
}

Expr draw(Call& call, Prim prim) {
  const ir::Type type{known(call[3].toScalarType()), call[0].toIntVector()};
  require(type.numel() > 0);
  return apply(prim, {call.number(1, DType::I64), call.number(2, DType::I64)}, {type})[0];
}

void permutation(Call& call) {
  const Expr keys = draw(call, Prim::Uniform);
  call.result(apply(Prim::Sort, {keys}, {keys.type(), {DType::I64, keys.shape()}},
                    ir::SortAttrs().pack())[1]);
}

}  // namespace

void add_factories(Rules& rules) {
  rules.add("copy_", {.lower = copy, .elementwise = true});
  rules.add("fill_.Scalar", {.lower = fill, .elementwise = true});
  rules.add("fill_.Tensor", fill);
  rules.add("zero_", [](Call& call) { fill_with(call, call.tensor(0).constant(0)); });
  rules.add("arange.start_out", arange);
  rules.add("linspace.out", [](Call& call) { call.result(evenly_spaced(call, 3)); });
  rules.add("eye.m_out", eye);
  rules.add("cat", cat);
  rules.add("tril", [](Call& call) { triangle(call, false); });
  rules.add("triu", [](Call& call) { triangle(call, true); });
  rules.add("tarry::uniform", [](Call& call) { call.result(draw(call, Prim::Uniform)); });
  rules.add("tarry::normal", [](Call& call) { call.result(draw(call, Prim::Normal)); });
  rules.add("tarry::permutation", permutation);
}

}  // namespace tarry::aten
