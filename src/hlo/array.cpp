#include "hlo/array.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/strided.h"

namespace tarry::hlo {
namespace {

void broadcast_scalars(Arrays& operands) {
  const Dims dims = std::ranges::max(operands, {}, &Array::rank).dims();
  for (Array& operand : operands) operand = operand.expand(dims);
}

Arrays starts_of(const Array& x, int64_t dim, const Array& start) {
  Arrays starts(x.rank(), start.constant(0));
  starts[dim] = start;
  return starts;
}

// Consecutive rows of an array, which may run backwards.
struct Rows {
  explicit Rows(const Array& part) : base(part), count(part.size(0)) {
    Writer& w = part.writer();
    const Instruction* source = &w.producer(part);
    if (source->op == Op::Reshape) source = &w.producer({w, source->operands[0]});
    if (source->op != Op::Slice) return;
    const Array whole(w, source->operands[0]);
    if (source->results[0].dims[0] != count ||
        whole.numel() / whole.size(0) * count != part.numel())
      return;
    base = whole;
    first = source->lists[0][0];
  }

  bool extend(const Rows& next) {
    if (next.base.ref().instruction != base.ref().instruction ||
        next.base.ref().result != base.ref().result)
      return false;
    const bool precedes = next.count == 1 && next.first + 1 == first && (count == 1 || is_reversed);
    if (!precedes && (is_reversed || next.first != first + count)) return false;
    is_reversed = precedes;
    first = std::min(first, next.first);
    count += next.count;
    return true;
  }

  Array base;
  int64_t count;
  int64_t first = 0;
  bool is_reversed = false;
};

// Stacking what a loop has collected then costs nothing.
Arrays with_slices_joined(const Arrays& parts) {
  std::vector<Rows> runs;
  for (const Array& part : parts) {
    if (const Rows rows(part); runs.empty() || !runs.back().extend(rows)) runs.push_back(rows);
  }
  Arrays joined;
  for (const Rows& run : runs) {
    Dims dims = parts[0].dims();
    dims[0] = run.count;
    const Array rows = run.base.narrow(0, run.first, run.count).reshape(dims);
    joined.push_back(run.is_reversed ? rows.reverse({0}) : rows);
  }
  return joined;
}

}  // namespace

Array::Array(Writer& writer, Ref ref)
    : writer_(&writer), ref_(ref), shape_(writer.computation().shape(ref)) {}

Array Array::apply(Op op, Shape result, std::vector<Dims> lists, std::string word) const {
  return writer_->add(op, std::move(result), {*this}, std::move(lists), std::move(word));
}

Array Array::constant(double value) const {
  return is_float(element()) ? writer_->real(element(), value)
                             : writer_->integer(element(), static_cast<int64_t>(value));
}

Array Array::to(Element element) const {
  if (element == shape_.element) return *this;
  return apply(Op::Elementwise, {element, dims()}, {}, "convert");
}

Array Array::bitcast(const Shape& shape) const {
  return shape == shape_ ? *this : apply(Op::Elementwise, shape, {}, "bitcast_convert");
}

Array Array::reshape(const Dims& dims) const {
  if (dims == shape_.dims) return *this;
  const Instruction& source = writer_->producer(*this);
  if (source.op == Op::Reshape) return Array(*writer_, source.operands[0]).reshape(dims);
  return apply(Op::Reshape, {element(), dims});
}

Array Array::expand(const Dims& dims) const {
  if (dims == shape_.dims) return *this;
  if (ir::product(dims) == numel()) return reshape(dims);
  Dims kept;
  Dims places;
  for (int d = 0; d < rank(); ++d) {
    if (size(d) == 1) continue;
    kept.push_back(size(d));
    places.push_back(std::ssize(dims) - rank() + d);
  }
  return reshape(kept).apply(Op::Broadcast, {element(), dims}, {places});
}

Array Array::permute(const Dims& order) const {
  if (std::ranges::is_sorted(order)) return *this;
  return apply(Op::Transpose, {element(), ir::permuted(dims(), order)}, {order});
}

Array Array::reverse(const Dims& dims) const { return apply(Op::Reverse, shape_, {dims}); }

Array Array::slice(const Dims& starts, const Dims& sizes) const {
  if (sizes == dims()) return *this;
  Dims limits = starts;
  for (int d = 0; d < rank(); ++d) limits[d] += sizes[d];
  return apply(Op::Slice, {element(), sizes}, {starts, limits});
}

Array Array::narrow(int64_t dim, int64_t start, int64_t length) const {
  Dims starts(rank());
  Dims sizes = dims();
  starts[dim] = start;
  sizes[dim] = length;
  return slice(starts, sizes);
}

Array Array::narrow(int64_t dim, const Array& start, int64_t length) const {
  Arrays operands = starts_of(*this, dim, start);
  operands.insert(operands.begin(), *this);
  Shape result = shape_;
  result.dims[dim] = length;
  return writer_->add(Op::DynamicSlice, result, operands);
}

Array Array::paste(int64_t dim, const Array& start, const Array& update) const {
  Arrays operands = starts_of(*this, dim, start);
  operands.insert(operands.begin(), {*this, update});
  return writer_->add(Op::DynamicUpdate, shape_, operands);
}

Array Array::lengthen(int64_t dim, int64_t length) const {
  if (length == size(dim)) return *this;
  Dims high(rank());
  Shape result = shape_;
  high[dim] = length - size(dim);
  result.dims[dim] = length;
  return writer_->add(Op::Pad, result, {*this, constant(0)}, {Dims(rank()), high});
}

Array Array::unsharded(const Dims& dims) const {
  if (dims.empty() || writer_->module().partitions == 1) return *this;
  return apply(Op::Unsharded, shape_, {dims});
}

Array Array::evenly_sharded(Dims dims) const {
  dims.erase_if([&](int64_t d) { return size(d) % writer_->module().partitions == 0; });
  return unsharded(dims);
}

Arrays Writer::add(Instruction instruction, const Arrays& operands) {
  for (const Array& operand : operands) instruction.operands.push_back(operand.ref());
  instruction.origin = origin;
  const int count = static_cast<int>(instruction.results.size());
  const int index = static_cast<int>(computation_.instructions.size());
  computation_.instructions.push_back(std::move(instruction));
  Arrays results;
  for (int i = 0; i < count; ++i) results.emplace_back(*this, Ref{index, i});
  return results;
}

Array Writer::add(Op op, Shape result, const Arrays& operands, std::vector<Dims> lists,
                  std::string word, int body) {
  return add({op, {std::move(result)}, {}, std::move(lists), std::move(word), body}, operands)[0];
}

Array Writer::parameter(Shape shape, const ir::Sharding* sharding) {
  return add({.op = Op::Parameter,
              .results = {std::move(shape)},
              .lists = {{parameters_++}},
              .is_root = true,
              .sharding = sharding},
             {})[0];
}

Array Writer::integer(Element element, int64_t value) {
  Array& constant = constants_[{element, value}];
  if (!constant) constant = add(Op::Constant, {element, {}}, {}, {{value}});
  return constant;
}

Array Writer::real(Element element, double value) {
  if (element < Element::F32) return real(Element::F32, value).to(element);
  if (element == Element::F32) value = static_cast<float>(value);
  return integer(element, std::bit_cast<int64_t>(value));
}

Array Writer::iota(const Shape& shape, int64_t dim) { return add(Op::Iota, shape, {}, {{dim}}); }

int Writer::body(std::string_view name, const std::vector<Element>& parameters,
                 const std::function<Arrays(const Arrays&)>& compute) {
  const auto [entry, added] =
      bodies_.try_emplace({std::string(name), parameters}, module_.bodies.size());
  if (!added) return entry->second;
  std::vector<Shape> scalars;
  for (Element element : parameters) scalars.push_back({element, {}});
  module_.bodies.push_back(computation_of(scalars, compute));
  return entry->second;
}

Computation Writer::computation_of(const std::vector<Shape>& parameters,
                                   const std::function<Arrays(const Arrays&)>& compute) {
  Computation computation;
  Writer inner(module_, computation);
  Arrays given;
  for (const Shape& shape : parameters) given.push_back(inner.parameter(shape));
  inner.finish(compute(given));
  return computation;
}

Arrays Writer::loop(int64_t count, const Arrays& state,
                    const std::function<Arrays(const Array&, const Arrays&)>& next) {
  Arrays operands = state;
  operands.push_back(integer(Element::S32, 0));
  std::vector<Shape> shapes;
  for (const Array& operand : operands) shapes.push_back(operand.shape());
  Computation body = computation_of(shapes, [&](const Arrays& given) {
    given.back().writer().origin = origin;
    Arrays results = next(given.back(), {given.begin(), given.end() - 1});
    results.push_back(given.back() + 1);
    return results;
  });
  const int index = static_cast<int>(module_.bodies.size());
  module_.bodies.push_back(std::move(body));
  module_.bodies.push_back(computation_of(shapes, [&](const Arrays& given) {
    return Arrays{given.back() < static_cast<double>(count)};
  }));
  Arrays results = add({.op = Op::While, .results = shapes, .body = index}, operands);
  results.pop_back();
  return results;
}

void Writer::finish(const Arrays& results) {
  std::vector<Instruction> all = std::exchange(computation_.instructions, {});
  std::vector<bool> live(all.size());
  for (const Array& result : results) live[result.ref().instruction] = true;
  for (size_t i = all.size(); i-- > 0;) {
    if (!live[i] && !all[i].is_root) continue;
    live[i] = true;
    for (Ref operand : all[i].operands) live[operand.instruction] = true;
  }
  std::vector<int> image(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (!live[i]) continue;
    image[i] = static_cast<int>(computation_.instructions.size());
    for (Ref& operand : all[i].operands) operand.instruction = image[operand.instruction];
    computation_.instructions.push_back(std::move(all[i]));
  }
  for (const Array& result : results)
    computation_.results.push_back({image[result.ref().instruction], result.ref().result});
}

Array elementwise(std::string_view name, Arrays operands) {
  broadcast_scalars(operands);
  const Array& last = operands.back();
  return last.writer().add(Op::Elementwise, last.shape(), operands, {}, std::string(name));
}

Array concatenate(const Arrays& parts, int64_t dim) {
  const Arrays joined = dim == 0 && parts[0].numel() > 0 ? with_slices_joined(parts) : parts;
  if (joined.size() == 1) return joined[0];
  Shape result = joined[0].shape();
  result.dims[dim] = 0;
  for (const Array& part : joined) result.dims[dim] += part.size(dim);
  return joined[0].writer().add(Op::Concatenate, result, joined, {{dim}});
}

Array compare(std::string_view direction, const Array& a, const Array& b) {
  Arrays operands{a, b};
  broadcast_scalars(operands);
  return a.writer().add(Op::Compare, {Element::Pred, operands[0].dims()}, operands, {},
                        std::string(direction));
}

Array where(const Array& condition, const Array& a, const Array& b) {
  return elementwise("select", {condition, a, b});
}

int combining(std::string_view name, const Array& like) {
  return like.writer().body(name, {like.element(), like.element()},
                            [&](const Arrays& x) { return Arrays{elementwise(name, x)}; });
}

Array reduce(std::string_view name, const Array& x, const Array& identity, const Dims& dims) {
  Dims kept = x.dims();
  Dims left;
  for (int d = 0; d < x.rank(); ++d) {
    if (std::ranges::count(dims, d) == 0) left.push_back(x.size(d));
  }
  for (int64_t dim : dims) kept[dim] = 1;
  return x.writer()
      .add(Op::Reduce, {x.element(), left}, {x, identity}, {dims}, {}, combining(name, x))
      .reshape(kept);
}

}  // namespace tarry::hlo
