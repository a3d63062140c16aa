// Matrix products, attention, sorting, scans and transforms.
#include <limits>

#include "hlo/primitives.h"
#include "ir/library.h"

namespace tarry::hlo {
namespace {

using ir::Prim;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The product of two batches of matrices, either of which may be transposed. Halves are summed,
// and given, in float32.
Array product(const Array& a, const Array& b, bool a_transposed = false,
              bool b_transposed = false) {
  const int64_t rows = a.rank() - 2;
  Shape result{a.element() == Element::S32 ? a.element() : std::max(a.element(), Element::F32),
               a.dims()};
  result.dims[rows] = a.size(a_transposed ? -1 : -2);
  result.dims.back() = b.size(b_transposed ? -2 : -1);
  return a.writer().add(Op::Dot, result, {a, b},
                        {ir::all_dims(static_cast<int>(rows)),
                         {a_transposed ? rows : rows + 1},
                         {b_transposed ? rows + 1 : rows}});
}

Array narrowed(const Array& x, const Shape& result) {
  return pointwise(Prim::Convert, result, {x});
}

// The query heads that share a key head are stacked along the positions.
class Attention {
 public:
  Attention(const ir::Node& node, const Array& query, const Array& key, const Array& value,
            const Array& mask)
      : attrs_(ir::AttentionAttrs::unpack(node.attrs)),
        k_(widen(key)),
        v_(widen(value)),
        heads_{query.size(0), query.size(1), query.size(2)} {
    q_ = stacked(query);
    scores_ = product(q_, k_, false, true) * attrs_.scale;
    const Dims all{heads_[0], heads_[1], heads_[2], key.size(2)};
    if (mask) scores_ = scores_ + stacked(widen(mask).to(scores_.element()).expand(all));
    if (!attrs_.causal) return;
    const auto position = [&](int dim) { return query.writer().iota({Element::S32, all}, dim); };
    scores_ = where(stacked(position(3) > position(2)), -kInfinity, scores_);
  }

  // As in eager, a query that may see no key gives zeros.
  Arrays forward(const std::vector<Shape>& results) const {
    const Array highest = reduction(Prim::ReduceMax, scores_, {3});
    const Array peak = where(eq(highest, -kInfinity), 0, highest);
    const Array weights = exp(scores_ - peak.expand(scores_.dims()));
    const Array summed = sum(weights, {3});
    const Array total = where(eq(summed, 0), 1, summed);
    const Array out = product(weights, v_) / total.expand(q_.dims());
    return {result(unstacked(out), results[0]),
            result((peak + log(total)).reshape(heads_), results[1])};
  }

  Arrays backward(const Array& given, const Array& out, const Array& logsumexp,
                  const std::vector<Shape>& results) const {
    const Dims& all = scores_.dims();
    const Array grad = stacked(given);
    const Array weights = exp(scores_ - logsumexp.reshape({all[0], all[1], all[2], 1}).expand(all));
    const Array expected = sum(grad * stacked(out), {3}).expand(all);
    const Array slopes = weights * (product(grad, v_, false, true) - expected) * attrs_.scale;
    return {result(unstacked(product(slopes, k_)), results[0]),
            result(product(slopes, q_, true), results[1]),
            result(product(weights, grad, true), results[2])};
  }

 private:
  Array stacked(const Array& x) const {
    return widen(x).reshape({heads_[0], k_.size(1), heads_[1] / k_.size(1) * heads_[2], x.size(3)});
  }
  Array unstacked(const Array& x) const {
    return x.reshape({heads_[0], heads_[1], heads_[2], x.size(3)});
  }
  Array result(const Array& x, const Shape& shape) const {
    return narrowed(x.permute(attrs_.order(x.rank())), shape);
  }

  ir::AttentionAttrs attrs_;
  Array q_, k_, v_, scores_;
  Dims heads_;
};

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

Arrays library(const ir::Node& node, const Arrays& in, const std::vector<Shape>& results) {
  const auto optional = [&](size_t i) { return i < in.size() ? in[i] : Array(); };
  switch (node.prim) {
    case Prim::Matmul: {
      const Array c = product(in[0], in[1]);
      return {narrowed(optional(2) ? c + widen(in[2]) : c, results[0])};
    }
    case Prim::Attention: return Attention(node, in[0], in[1], in[2], optional(3)).forward(results);
    case Prim::AttentionBackward:
      return Attention(node, in[1], in[2], in[3], optional(6))
          .backward(in[0], in[4], in[5], results);
    case Prim::Sort: return sort(ir::SortAttrs::unpack(node.attrs), in[0], results[0].dims);
    case Prim::Fft: return {fft(ir::FftAttrs::unpack(node.attrs), in[0], results[0])};
    case Prim::Cumsum: return {narrowed(cumulative_sum(widen(in[0]), node.attrs[0]), results[0])};
    case Prim::Normal: return {random(node.prim, results[0], in[0], in[1])};
    default: return windowed(node, in, results);
  }
}

}  // namespace tarry::hlo
