#include "hlo/nodes.h"

#include <algorithm>

#include "ir/loop.h"

namespace tarry::hlo {

using ir::DType;
using ir::Family;
using ir::Node;
using ir::Prim;
using ir::ValueId;

namespace {

Dims with_leading(int64_t extent, Dims dims) {
  dims.insert(dims.begin(), extent);
  return dims;
}

// What a loop scans: the rows of `array` from `first` on, forwards or backwards.
struct Scanned {
  explicit Scanned(std::span<const Array> rows) {
    Arrays parts;
    for (const Array& row : rows) parts.push_back(row.reshape(with_leading(1, row.dims())));
    array = concatenate(parts, 0);
    // A backward pass reads what the forward pass collected, which need not be copied for that.
    Writer& w = array.writer();
    if (const Instruction& source = w.producer(array);
        source.op == Op::Reverse && source.lists[0] == Dims{0}) {
      first = std::ssize(rows) - 1;
      step = -1;
      array = {w, source.operands[0]};
    }
    if (const Instruction& source = w.producer(array); source.op == Op::Slice) {
      const Array whole(w, source.operands[0]);
      if (whole.numel() / whole.size(0) != rows[0].numel()) return;
      first += source.lists[0][0];
      array = whole;
    }
  }

  Array array;
  int64_t first = 0;
  int step = 1;
};

}  // namespace

// XLA's partitioner loses track of shapes where a dimension has more tiles than elements.
Array constrained(const Array& x, const ir::Sharding* sharding) {
  return x.writer().add(
      {.op = Op::Constraint, .results = {x.shape()}, .sharding = sharding->without_excess_tiles()},
      {x})[0];
}

NodeTranslator::NodeTranslator(const ir::Graph& graph, Writer& writer)
    : arrays(graph.values.size()), graph_(graph), writer_(writer), last_user_(arrays.size()) {
  for (const Node& node : graph.nodes) {
    for (ValueId operand : node.operands) last_user_[operand] = node.result;
  }
}

Arrays NodeTranslator::run() {
  for (const Node& node : graph_.nodes) {
    if (node.result_count > 0 && arrays[node.result]) continue;
    writer_.origin = node.origin;
    std::ranges::copy(translate(node), arrays.begin() + node.result);
  }
  Arrays outputs;
  for (ValueId output : graph_.outputs) outputs.push_back(arrays[output]);
  return outputs;
}

// XLA's rewrites of arithmetic with constants change results, so it is not shown the floats.
Array NodeTranslator::constant(DType dtype, int64_t bits) const {
  const Array value = writer_.integer(element_of(dtype), bits);
  return is_float(dtype) ? value.apply(Op::Barrier, value.shape()) : value;
}

Array NodeTranslator::shift(const Node& node) const {
  const ValueId scalar = ir::Graph::shift(node);
  return scalar == ir::kNoValue ? Array() : arrays[scalar];
}

// Without the dimensions along which it only repeats, so that XLA need not store the repeats.
Array NodeTranslator::unexpanded(ValueId value) const {
  const Node& node = graph_.producer(value);
  if (node.prim != Prim::View) return arrays[value];
  ir::Strided region = graph_.region(node);
  for (size_t d = 0; d < region.shape.size(); ++d) {
    if (region.strides[d] == 0) region.shape[d] = 1;
  }
  return view(arrays[node.operands[0]], region, shift(node));
}

// Null unless this write is the last of some that fill an Undefined, in order.
Array NodeTranslator::concatenation(const Node& write) {
  const ValueId base = write.operands[0];
  auto known = pieces_.extract(base);
  if (!known && graph_.producer(base).prim != Prim::Undefined) return {};
  Pieces pieces = known ? std::move(known.mapped()) : Pieces();
  const Dims& whole = graph_.type(base).shape;
  const Dims strides = ir::row_major_strides(whole);
  const ir::Strided region = graph_.region(write);
  if (shift(write) || region.shape.size() != whole.size()) return {};
  for (int64_t d = 0; d < std::ssize(whole); ++d) {
    if (region.shape[d] > 1 && region.strides[d] != strides[d]) return {};
    if (region.shape[d] == whole[d]) continue;
    if (pieces.dim >= 0 && pieces.dim != d) return {};
    pieces.dim = d;
  }
  if (pieces.dim < 0 || region.offset != pieces.length * strides[pieces.dim]) return {};
  pieces.parts.push_back(arrays[write.operands[1]]);
  pieces.length += region.shape[pieces.dim];
  if (pieces.length == whole[pieces.dim]) return concatenate(pieces.parts, pieces.dim);
  pieces_[write.result] = std::move(pieces);
  return {};
}

// A matmul that comes again is a checkpoint's. XLA would merge it with the first, or run it as
// early, unless its operands wait for something that the backward pass has just computed.
void NodeTranslator::keep_apart_if_recomputed(const Node& product, Arrays& operands) {
  const auto [begin, end] = products_.equal_range(product.operands[0]);
  const auto original = std::find_if(begin, end, [&](const auto& entry) {
    const Node& other = *entry.second;
    return other.prim == product.prim && other.operands == product.operands &&
           other.attrs == product.attrs;
  });
  if (original == end) {
    products_.emplace(product.operands[0], &product);
    return;
  }
  Arrays held{operands[0]};
  ValueId latest = product.result - 1;
  for (; latest > original->second->result; --latest) {
    const ValueId base = graph_.strip_views(latest);
    const bool is_new = base > original->second->result && !graph_.producer(base).operands.empty();
    if (!is_new || graph_.type(base).numel() <= 1 || last_user_[latest] <= product.result) continue;
    held.push_back(arrays[latest]);
    break;
  }
  std::vector<Shape> shapes;
  for (const Array& each : held) shapes.push_back(each.shape());
  held = writer_.add({.op = Op::Barrier, .results = shapes}, held);
  operands[0] = held[0];
  // XLA takes out of a barrier what nothing uses afterwards.
  if (held.size() > 1) arrays[latest] = held[1];
}

Arrays NodeTranslator::loop(const Node& node, const Arrays& operands) const {
  const auto& body = static_cast<const ir::LoopBody&>(*node.callee);
  const size_t given = body.carried + body.invariant;
  Arrays state(operands.begin(), operands.begin() + static_cast<ptrdiff_t>(given));
  std::vector<Scanned> scanned;
  for (size_t i = given; i < operands.size(); i += body.count)
    state.push_back(scanned.emplace_back(std::span(operands).subspan(i, body.count)).array);
  const size_t inputs = state.size();
  for (ValueId output : std::span(body.graph.outputs).subspan(body.carried)) {
    const ir::Type& type = body.graph.type(output);
    state.push_back(writer_.integer(Element::U8, 0)
                        .to(element_of(type.dtype))
                        .expand(with_leading(body.count, type.shape)));
  }

  state = writer_.loop(body.count, state, [&](const Array& index, Arrays next) {
    NodeTranslator inner(body.graph, index.writer());
    for (const Node& input : body.graph.nodes) {
      if (input.prim != Prim::Input) continue;
      const auto i = static_cast<size_t>(input.attrs[0]);
      Array value = i == 0 ? index.to(Element::S64) : next[i - 1];
      if (i > given) {
        const Scanned& rows = scanned[i - 1 - given];
        value = value.narrow(0, index * rows.step + static_cast<double>(rows.first), 1);
      }
      inner.arrays[input.result] = value.reshape(body.graph.type(input.result).shape);
    }
    const Arrays outputs = inner.run();
    std::copy_n(outputs.begin(), body.carried, next.begin());
    for (size_t i = body.carried; i < outputs.size(); ++i) {
      Array& all = next[inputs + i - body.carried];
      all = all.paste(0, index, outputs[i].reshape(with_leading(1, outputs[i].dims())));
    }
    return next;
  });

  Arrays results(state.begin(), state.begin() + body.carried);
  for (const Array& all : std::span(state).subspan(inputs)) {
    for (int64_t i = 0; i < body.count; ++i)
      results.push_back(all.narrow(0, i, 1).reshape({all.dims().begin() + 1, all.dims().end()}));
  }
  return results;
}

Arrays NodeTranslator::translate(const Node& node) {
  Arrays in;
  std::vector<Shape> results;
  for (ValueId operand : node.operands) {
    if (graph_.type(operand).dtype != DType::Token) in.push_back(arrays[operand]);
  }
  for (const ir::Type& type : graph_.result_types(node)) {
    if (type.dtype != DType::Token) results.push_back(Shape::of(type));
  }
  if (has_mask(node)) in.back() = unexpanded(node.operands.back());
  if (node.prim >= Prim::Matmul && node.prim <= Prim::AttentionBackward) {
    keep_apart_if_recomputed(node, in);
    if (writer_.module().target.widens_matmuls) std::ranges::transform(in, in.begin(), widen);
  }
  switch (node.prim) {
    case Prim::Token:
    case Prim::Check: return {};
    case Prim::Constant: return {constant(graph_.type(node.result).dtype, node.attrs[0])};
    case Prim::Undefined:
      return {writer_.integer(Element::U8, 0).to(results[0].element).expand(results[0].dims)};
    case Prim::View: return {view(in[0], graph_.region(node), shift(node))};
    case Prim::Write: {
      const Array whole = concatenation(node);
      return {whole ? whole : write(in[0], in[1], graph_.region(node), shift(node))};
    }
    case Prim::Bitcast: return {reinterpret(in[0], results[0])};
    case Prim::Iota:
      return {
          writer_.iota({Element::S64, {ir::product(results[0].dims)}}, 0).reshape(results[0].dims)};
    case Prim::Uniform: return {random(node.prim, results[0], in[0], in[1])};
    case Prim::Gather:
      return {gather(unexpanded(node.operands[0]), node.attrs[0], unexpanded(node.operands[1]),
                     results[0].dims)};
    case Prim::Scatter:
      return {scatter(in[0], node.attrs[0], unexpanded(node.operands[1]), in[2],
                      static_cast<ir::Combine>(node.attrs[1]))};
    case Prim::Shard: return {constrained(in[0], ir::Sharding::with_id(node.attrs[0]))};
    case Prim::Loop: return loop(node, in);
    case Prim::HostCall: {
      const bool effectful = std::ssize(results) < node.result_count;
      return writer_.add({.op = Op::CustomCall,
                          .results = results,
                          .lists = {{effectful ? 1 : 0}},
                          .word = node.callee->name(),
                          .is_root = effectful},
                         in);
    }
    default: break;
  }
  if (is_collective(node.prim)) return {collective(node, in[0], results[0])};
  if (node.family() == Family::Library) return library(node, in, results);
  if (node.family() == Family::Reduction) return {reduction(node.prim, in[0], node.attrs)};
  return {pointwise(node.prim, results[0], in).expand(results[0].dims)};
}

}  // namespace tarry::hlo
