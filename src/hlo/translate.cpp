// A program's parameters and results. What lies between them is in nodes.cpp.
#include "hlo/translate.h"

#include <algorithm>
#include <limits>

#include "hlo/nodes.h"
#include "ir/collective.h"

namespace tarry::hlo {
namespace {

using ir::DType;
using ir::Node;
using ir::Prim;
using ir::Sharding;
using ir::ValueId;

class Translator {
 public:
  Translator(const ir::Graph& graph, const Options& options)
      : graph_(graph),
        options_(options),
        writer_(out_.module, out_.module.main),
        nodes_(graph, writer_) {
    out_.scalars = ir::HostScalars(graph);
    out_.module.partitions = graph.placement.partitions;
    out_.module.target = options.target;
    out_.module.numerics = graph.placement.numerics;
    for (const Node& node : graph.nodes) {
      if (is_collective(node.prim))
        out_.module.replicas = static_cast<const ir::Group&>(*node.callee).world_size;
    }
  }

  Translation run() && {
    add_inputs();
    add_scalars();
    for (const auto& [index, value] : inputs_) {
      Array& input = nodes_.arrays[value];
      const Dims& shape = graph_.type(value).shape;
      if (input.dims() != shape)
        input = constrained(input.slice(Dims(shape.size()), shape), sharding_of(index));
    }
    out_.module.aliased_result.assign(out_.inputs.size() + out_.vectors.size(), -1);
    Arrays results = nodes_.run();
    if (options_.marks_failures) mark_failures(results);
    for (size_t i = 0; i < results.size(); ++i) results[i] = result(i, results[i]);
    writer_.finish(results);
    return std::move(out_);
  }

 private:
  const Sharding* replicated(const ir::Type& type) const {
    const int partitions = graph_.placement.partitions;
    return partitions > 1 ? Sharding::replicated(type, partitions) : nullptr;
  }

  const Sharding* sharding_of(int64_t input) const {
    const Sharding* const given = graph_.placement.of(input);
    return given != nullptr ? given : replicated(graph_.type(inputs_.at(input)));
  }

  void add_inputs() {
    for (const Node& node : graph_.nodes) {
      if (node.prim == Prim::Input) inputs_[node.attrs[0]] = node.result;
    }
    for (const auto& [index, value] : inputs_) {
      out_.inputs.push_back(static_cast<int>(index));
      Shape shape = Shape::of(graph_.type(value));
      const Sharding* const sharding = sharding_of(index);
      if (sharding != nullptr && options_.pads) shape.dims = sharding->padded_shape();
      nodes_.arrays[value] = writer_.parameter(shape, sharding);
    }
  }

  // Of the host's scalars, those that the device uses.
  std::vector<bool> used_scalars() const {
    std::vector<bool> used(graph_.values.size());
    for (ValueId output : graph_.outputs) used[output] = true;
    for (const Node& node : graph_.nodes) {
      if (node.result_count == 1 && out_.scalars.place_of(node.result) >= 0) continue;
      for (ValueId operand : node.operands) used[operand] = true;
    }
    return used;
  }

  void add_scalars() {
    const ir::HostScalars& scalars = out_.scalars;
    const auto carrier = [&](ValueId value) {
      const DType dtype = graph_.type(value).dtype;
      return dtype == DType::Bool && scalars.depends_on_scalars(scalars.place_of(value))
                 ? DType::I64
                 : math_type(dtype);
    };
    const auto define = [&](ValueId value, const Array& carried) {
      nodes_.arrays[value] = pointwise(Prim::Convert, Shape::of(graph_.type(value)), {carried});
    };
    const std::vector<bool> used = used_scalars();
    std::map<DType, std::vector<ValueId>> passed;
    std::vector<ValueId> others;
    for (ValueId value = 0; value < std::ssize(used); ++value) {
      const int place = scalars.place_of(value);
      if (place < 0) continue;
      (used[value] && scalars.depends_on_scalars(place) ? passed[carrier(value)] : others)
          .push_back(value);
    }
    Arrays vectors;
    for (const auto& [dtype, values] : passed) {
      const ir::Type type{dtype, {std::ssize(values)}};
      vectors.push_back(writer_.parameter(Shape::of(type), replicated(type)));
    }
    for (const auto& [dtype, values] : passed) {
      const Array& vector = vectors[out_.vectors.size()];
      std::vector<int>& places = out_.vectors.emplace_back(ScalarVector{dtype}).places;
      for (ValueId value : values) {
        define(value, vector.narrow(0, std::ssize(places), 1).reshape({}));
        places.push_back(scalars.place_of(value));
      }
    }
    // Those that are not constants have no user, and are dropped.
    const std::vector<int64_t> constants = scalars.evaluate({});
    for (ValueId value : others) {
      writer_.origin = graph_.producer(value).origin;
      define(value, nodes_.constant(carrier(value), constants[scalars.place_of(value)]));
    }
  }

  void mark_failures(Arrays& results) {
    Array ok;
    for (const Node& node : graph_.nodes) {
      if (node.prim != Prim::Check) continue;
      const Array& holds = nodes_.arrays[node.operands[1]];
      ok = ok ? ok & holds : holds;
    }
    for (size_t i = 0; ok && i < results.size(); ++i) {
      const DType dtype = graph_.type(graph_.outputs[i]).dtype;
      const Array mark = is_float(dtype)
                             ? results[i].constant(std::numeric_limits<double>::quiet_NaN())
                             : writer_.integer(element_of(dtype), lowest(dtype));
      results[i] = where(ok, results[i], mark);
    }
  }

  Array result(size_t i, Array value) {
    const Node& source = graph_.producer(graph_.outputs[i]);
    const Sharding* sharding =
        source.prim == Prim::Shard ? Sharding::with_id(source.attrs[0]) : nullptr;
    if (const int64_t input = i < options_.replaces.size() ? options_.replaces[i] : -1;
        input >= 0) {
      value = value.reshape(graph_.type(inputs_.at(input)).shape);
      sharding = sharding_of(input);
      out_.module.aliased_result[std::ranges::find(out_.inputs, input) - out_.inputs.begin()] =
          static_cast<int>(i);
    }
    out_.module.result_shardings.push_back(sharding);
    if (sharding == nullptr || !options_.pads) return value;
    const Dims padded = sharding->padded_shape();
    for (int d = 0; d < value.rank(); ++d) value = value.lengthen(d, padded[d]);
    return value;
  }

  const ir::Graph& graph_;
  const Options& options_;
  Translation out_;
  Writer writer_;
  NodeTranslator nodes_;
  std::map<int64_t, ValueId> inputs_;  // by index
};

}  // namespace

Translation translate(const ir::Graph& graph, const Options& options) {
  return Translator(graph, options).run();
}

}  // namespace tarry::hlo
