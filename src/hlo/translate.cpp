#include "hlo/translate.h"

#include <algorithm>

#include "hlo/primitives.h"

namespace tarry::hlo {
namespace {

using ir::DType;
using ir::Family;
using ir::Node;
using ir::Prim;
using ir::ValueId;

class Translator {
 public:
  Translator(const ir::Graph& graph, bool flat, Halves halves)
      : graph_(graph),
        flat_(flat),
        halves_(halves),
        writer_(out_.module, out_.module.main),
        arrays_(graph.values.size()) {}

  Translation run() && {
    add_inputs();
    add_words();
    for (const Node& node : graph_.nodes) {
      if (node.result_count > 0 && arrays_[node.result]) continue;
      writer_.origin = node.origin;
      std::ranges::copy(translate(node), arrays_.begin() + node.result);
    }
    Arrays results;
    for (ValueId output : graph_.outputs)
      results.push_back(arrays_[output].reshape(outer(output).dims));
    writer_.finish(results);
    out_.module.aliased_result.assign(out_.inputs.size() + out_.vectors.size(), -1);
    return std::move(out_);
  }

 private:
  Shape shape(ValueId value) const { return Shape::of(graph_.type(value)); }

  Shape outer(ValueId value) const {
    return flat_ ? Shape{shape(value).element, {graph_.type(value).numel()}} : shape(value);
  }

  void add_inputs() {
    std::map<int64_t, ValueId> inputs;
    for (const Node& node : graph_.nodes) {
      if (node.prim == Prim::Input) inputs[node.attrs[0]] = node.result;
    }
    for (const auto& [index, value] : inputs) {
      out_.inputs.push_back(static_cast<int>(index));
      arrays_[value] = writer_.parameter(outer(value));
    }
    for (const auto& [index, value] : inputs) reshaped_.push_back(value);
  }

  // The host narrows doubles, so that a program of floats needs no doubles of the device.
  void add_words() {
    std::map<DType, std::vector<std::pair<ValueId, int>>> wanted;
    std::vector<bool> used(graph_.values.size());
    for (ValueId output : graph_.outputs) used[output] = true;
    for (const Node& node : graph_.nodes) {
      const ValueId first = node.operands.empty() ? ir::kNoValue : node.operands[0];
      if (node.prim == Prim::Convert && graph_.producer(first).prim == Prim::Scalar &&
          graph_.type(first).dtype == DType::F64 && graph_.type(node.result).dtype == DType::F32) {
        wanted[DType::F32].emplace_back(node.result, graph_.word_of(first));
        continue;
      }
      for (ValueId operand : node.operands) used[operand] = true;
    }
    for (const Node& node : graph_.nodes) {
      if (node.prim == Prim::Scalar && used[node.result])
        wanted[graph_.type(node.result).dtype].emplace_back(node.result,
                                                            graph_.word_of(node.result));
    }
    Arrays vectors;
    for (const auto& [dtype, values] : wanted)
      vectors.push_back(writer_.parameter({element_of(dtype), {std::ssize(values)}}));
    for (const auto& [dtype, values] : wanted) {
      const Array& vector = vectors[out_.vectors.size()];
      std::vector<int>& words = out_.vectors.emplace_back(WordVector{dtype}).words;
      for (const auto& [value, word] : values) {
        arrays_[value] = vector.narrow(0, std::ssize(words), 1).reshape({});
        words.push_back(word);
      }
    }
    for (ValueId value : reshaped_) arrays_[value] = arrays_[value].reshape(shape(value).dims);
  }

  Array shift(const Node& node) const {
    const ValueId word = ir::Graph::shift(node);
    return word == ir::kNoValue ? Array() : arrays_[word];
  }

  // Without the dimensions along which it only repeats, so that XLA need not store the repeats.
  Array unexpanded(ValueId value) const {
    const Node& node = graph_.producer(value);
    if (node.prim != Prim::View) return arrays_[value];
    ir::Strided region = graph_.region(node);
    for (size_t d = 0; d < region.shape.size(); ++d) {
      if (region.strides[d] == 0) region.shape[d] = 1;
    }
    return view(arrays_[node.operands[0]], region, shift(node));
  }

  // XLA's rewrites of arithmetic with constants change results, so it is not shown the floats.
  Array constant(const Node& node) {
    const Shape scalar = shape(node.result);
    const Array value = writer_.integer(scalar.element, node.attrs[0]);
    return is_float(scalar.element) ? value.apply(Op::Barrier, scalar) : value;
  }

  Arrays translate(const Node& node) {
    Arrays in;
    std::vector<Shape> results;
    for (ValueId operand : node.operands) {
      if (graph_.type(operand).dtype != DType::Token) in.push_back(arrays_[operand]);
    }
    for (const ir::Type& type : graph_.result_types(node)) {
      if (type.dtype != DType::Token) results.push_back(Shape::of(type));
    }
    switch (node.prim) {
      case Prim::Scalar:
      case Prim::Token:
      case Prim::Check: return {};
      case Prim::Constant: return {constant(node)};
      case Prim::Undefined:
        return {writer_.integer(Element::U8, 0).to(results[0].element).expand(results[0].dims)};
      case Prim::View: return {view(in[0], graph_.region(node), shift(node))};
      case Prim::Write: return {write(in[0], in[1], graph_.region(node), shift(node))};
      case Prim::Bitcast: return {reinterpret(in[0], results[0])};
      case Prim::Iota:
        return {writer_.iota({Element::S64, {ir::product(results[0].dims)}}, 0)
                    .reshape(results[0].dims)};
      case Prim::Uniform: return {random(node.prim, results[0], in[0], in[1])};
      case Prim::Gather:
        return {gather(unexpanded(node.operands[0]), node.attrs[0], unexpanded(node.operands[1]),
                       results[0].dims)};
      case Prim::Scatter:
        return {scatter(in[0], node.attrs[0], unexpanded(node.operands[1]), in[2],
                        static_cast<ir::Combine>(node.attrs[1]))};
      case Prim::Matmul:
        if (halves_ == Halves::Widened) std::ranges::transform(in, in.begin(), widen);
        break;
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
    if (node.family() == Family::Library) return library(node, in, results);
    if (node.family() == Family::Reduction) return {reduction(node.prim, in[0], node.attrs)};
    return {pointwise(node.prim, results[0], in).expand(results[0].dims)};
  }

  const ir::Graph& graph_;
  bool flat_;
  Halves halves_;
  Translation out_;
  Writer writer_;
  Arrays arrays_;                  // by value
  std::vector<ValueId> reshaped_;  // the inputs, once all parameters are declared
};

}  // namespace

Translation translate(const ir::Graph& graph, bool flat, Halves halves) {
  return Translator(graph, flat, halves).run();
}

}  // namespace tarry::hlo
