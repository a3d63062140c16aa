// Matmuls, sorting, scans and transforms.
#include "ir/library.h"
#include "hlo/primitives.h"

namespace tarry::hlo {
namespace {

using ir::Prim;

// A GPU sorts rows of this length in one launch, and longer ones in many.
constexpr int64_t kSortedAtOnce = 1024;

Array narrowed(const Array& x, const Shape& result) {
  return pointwise(Prim::Convert, result, {x});
}

// Sorts the values and their positions.
Arrays sort_pairs(const ir::SortAttrs& attrs, const Arrays& pairs, int64_t dim) {
  Writer& w = pairs[0].writer();
  const Element element = pairs[0].element();
  const Element position = pairs[1].element();
  const int body =
      w.body(attrs.descending ? "descending" : "ascending", {element, element, position, position},
             [&](const Arrays& pair) {
               const Array& a = pair[attrs.descending ? 1 : 0];
               const Array& b = pair[attrs.descending ? 0 : 1];
               return Arrays{is_float(element) ? (a < b) | (isnan(b) & eq(a, a)) : a < b};
             });
  return w.add({Op::Sort, {pairs[0].shape(), pairs[1].shape()}, {}, {{dim}}, {}, body}, pairs);
}

// Drops elements that cannot be among the first `count`, since they are not so in their own chunk.
// Equal elements stay in their order.
Arrays first_of_each_chunk(const ir::SortAttrs& attrs, const Arrays& pairs, int64_t count) {
  const int64_t dim = attrs.dim;
  const int64_t chunks = pairs[0].size(dim) / kSortedAtOnce;
  const int64_t rest = pairs[0].size(dim) % kSortedAtOnce;
  Dims folded = pairs[0].dims();
  folded[dim] = kSortedAtOnce;
  folded.insert(folded.begin() + dim, chunks);
  Dims kept = pairs[0].dims();
  kept[dim] = chunks * count;
  Arrays firsts;
  for (const Array& x : pairs)
    firsts.push_back(x.narrow(dim, 0, chunks * kSortedAtOnce).reshape(folded));
  firsts = sort_pairs(attrs, firsts, dim + 1);
  for (size_t i = 0; i < firsts.size(); ++i) {
    firsts[i] = firsts[i].narrow(dim + 1, 0, count).reshape(kept);
    if (rest > 0)
      firsts[i] = concatenate({firsts[i], pairs[i].narrow(dim, chunks * kSortedAtOnce, rest)}, dim);
  }
  return firsts;
}

Arrays sort(const ir::SortAttrs& attrs, const Array& x, const Dims& kept) {
  const int64_t count = kept[attrs.dim];
  Arrays pairs{x, x.writer().iota({index_element(x.size(attrs.dim)), x.dims()}, attrs.dim)};
  const bool is_cut =
      x.writer().module().partitions == 1 && count > 0 && 4 * count <= kSortedAtOnce;
  while (is_cut && pairs[0].size(attrs.dim) > kSortedAtOnce)
    pairs = first_of_each_chunk(attrs, pairs, count);
  pairs = sort_pairs(attrs, pairs, attrs.dim);
  for (Array& each : pairs) each = each.slice(Dims(x.rank()), kept);
  return {pairs[0], pairs[1].to(Element::S64)};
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

Array dot(const Array& a, const Array& b, Element element, bool a_transposed = false,
          bool b_transposed = false) {
  const int64_t rows = a.rank() - 2;
  Shape result{element, a.dims()};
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

// The 8-bit integers that `x` is a conversion of, or null.
Array bytes_under(const Array& x) {
  const Instruction& source = x.writer().producer(x);
  if (source.op != Op::Elementwise || source.word != "convert") return {};
  const Array bytes(x.writer(), source.operands[0]);
  return bytes.element() == Element::S8 || bytes.element() == Element::U8 ? bytes : Array();
}

// Only signed bytes reach the tensor cores, so unsigned ones are shifted down by 128.
Array integer_matmul(const Array& a, const Array& b) {
  const Array left = bytes_under(a);
  const Array right = bytes_under(b);
  if (!left || !right || right.element() != Element::S8) return dot(a, b, a.element());
  if (left.element() == Element::S8) return dot(left, right, a.element());
  const Array c = dot((a - 128).to(Element::S8), right, a.element());
  return c + (sum(b, {b.rank() - 2}) * 128).expand(c.dims());
}

Array matmul(const Arrays& in, const Shape& result) {
  if (!is_float(result.element)) return integer_matmul(in[0], in[1]);
  const bool is_plain = in[0].element() == result.element;
  const Module& module = in[0].writer().module();
  // cuBLAS sums in float32 whatever it writes, but a mesh would add up the rounded parts.
  if (is_plain && module.target.is_cuda && module.partitions == 1 && in.size() == 2)
    return dot(in[0], in[1], result.element);
  const Array c = product(in[0], in[1]);
  const Array sums = in.size() > 2 ? c + widen(in[2]) : c;
  // A GPU's compiler makes only a plain conversion a part of the matmul.
  return is_plain ? sums.to(result.element) : narrowed(sums, result);
}

}  // namespace

Array product(const Array& a, const Array& b, bool a_transposed, bool b_transposed) {
  return dot(a, b, std::max(a.element(), Element::F32), a_transposed, b_transposed);
}

Arrays library(const ir::Node& node, const Arrays& in, const std::vector<Shape>& results) {
  switch (node.prim) {
    case Prim::Matmul: return {matmul(in, results[0])};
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
