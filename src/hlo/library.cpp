// Matmuls, sorting, scans and transforms.
#include "ir/library.h"
#include "hlo/primitives.h"

namespace tarry::hlo {
namespace {

using ir::Prim;

Array narrowed(const Array& x, const Shape& result) {
  return pointwise(Prim::Convert, result, {x});
}

Arrays sort(const ir::SortAttrs& attrs, const Array& x, const Dims& kept) {
  Writer& w = x.writer();
  const Element element = x.element();
  const int body =
      w.body(attrs.descending ? "descending" : "ascending",
             {element, element, Element::S64, Element::S64}, [&](const Arrays& pair) {
               const Array& a = pair[attrs.descending ? 1 : 0];
               const Array& b = pair[attrs.descending ? 0 : 1];
               return Arrays{is_float(element) ? (a < b) | (isnan(b) & eq(a, a)) : a < b};
             });
  const Array positions = w.iota({Element::S64, x.dims()}, attrs.dim);
  Arrays sorted = w.add({Op::Sort, {x.shape(), positions.shape()}, {}, {{attrs.dim}}, {}, body},
                        {x, positions});
  for (Array& each : sorted) each = each.slice(Dims(x.rank()), kept);
  return sorted;
}

Array fft(const ir::FftAttrs& attrs, const Array& x, const Shape& result) {
  const Element complex = x.element() == Element::F32 ? Element::C64 : Element::C128;
  const Dims& reals = attrs.inverse ? result.dims : x.dims();
  const Dims lengths(reals.end() - attrs.rank, reals.end());
  const int64_t last = std::ssize(reals);
  Dims spectrum = attrs.inverse ? x.dims() : result.dims;
  spectrum.pop_back();
  Writer& w = x.writer();
  if (attrs.inverse) {
    const auto part = [&](int i) { return x.narrow(last, i, 1).reshape(spectrum); };
    const Array z = w.add(Op::Elementwise, {complex, spectrum}, {part(0), part(1)}, {}, "complex");
    return z.apply(Op::Fft, result, {lengths}, "IRFFT") * static_cast<double>(ir::product(lengths));
  }
  const Array z = x.apply(Op::Fft, {complex, spectrum}, {lengths}, "RFFT");
  Dims column = spectrum;
  column.push_back(1);
  const auto part = [&](const char* name) {
    return z.apply(Op::Elementwise, {x.element(), spectrum}, {}, name).reshape(column);
  };
  return w.add(Op::Concatenate, result, {part("real"), part("imag")}, {{last}});
}

Array cumulative_sum(const Array& x, int64_t dim) {
  const Dims ones(x.rank(), 1);
  Dims size = ones;
  Dims low(x.rank());
  size[dim] = x.size(dim);
  low[dim] = x.size(dim) - 1;
  return x.writer().add(Op::ReduceWindow, x.shape(), {x, x.constant(0)},
                        {size, ones, ones, low, Dims(x.rank())}, {}, combining("add", x));
}

}  // namespace

Array product(const Array& a, const Array& b, bool a_transposed, bool b_transposed) {
  const int64_t rows = a.rank() - 2;
  Shape result{a.element() == Element::S32 ? a.element() : std::max(a.element(), Element::F32),
               a.dims()};
  result.dims[rows] = a.size(a_transposed ? -1 : -2);
  result.dims.back() = b.size(b_transposed ? -2 : -1);
  const Dims left{a_transposed ? rows : rows + 1};
  const Dims right{b_transposed ? rows + 1 : rows};
  // XLA's partitioner can go wrong where a device has nothing but padding to sum over.
  const bool is_short = a.size(left[0]) < a.writer().module().partitions;
  return a.writer().add(Op::Dot, result,
                        is_short ? Arrays{a.unsharded(left), b.unsharded(right)} : Arrays{a, b},
                        {ir::all_dims(static_cast<int>(rows)), left, right});
}

Arrays library(const ir::Node& node, const Arrays& in, const std::vector<Shape>& results) {
  switch (node.prim) {
    case Prim::Matmul: {
      const Array c = product(in[0], in[1]);
      const Array sums = in.size() > 2 ? c + widen(in[2]) : c;
      // A GPU's compiler makes only a plain conversion a part of the matmul.
      const bool is_plain = in[0].element() == results[0].element;
      return {is_plain ? sums.to(results[0].element) : narrowed(sums, results[0])};
    }
    case Prim::Attention:
    case Prim::AttentionBackward: return attention(node, in, results);
    case Prim::Sort: return sort(ir::SortAttrs::unpack(node.attrs), in[0], results[0].dims);
    case Prim::Fft: return {fft(ir::FftAttrs::unpack(node.attrs), in[0], results[0])};
    case Prim::Cumsum: return {narrowed(cumulative_sum(widen(in[0]), node.attrs[0]), results[0])};
    case Prim::Normal: return {random(node.prim, results[0], in[0], in[1])};
    default: return windowed(node, in, results);
  }
}

}  // namespace tarry::hlo
