#include "ir/builder.h"

#include <bit>

#include "ir/hash.h"

namespace tarry::ir {
namespace {

uint64_t hash_of(const Node& node, const Type& result) {
  uint64_t hash = mix(static_cast<uint64_t>(node.prim), static_cast<uint64_t>(result.dtype) << 8);
  for (ValueId operand : node.operands) hash = mix(hash, operand);
  for (int64_t attr : node.attrs) hash = mix(hash, attr);
  for (int64_t extent : result.shape) hash = mix(hash, extent);
  return hash;
}

// The stride of a dimension of extent 1 means nothing, so it must not tell two views apart.
Dims region_attrs(const Strided& region) {
  Dims attrs(region.shape.size() + 1, region.offset);
  for (size_t d = 0; d < region.shape.size(); ++d) {
    attrs[d + 1] = region.shape[d] == 1 ? 0 : region.strides[d];
  }
  return attrs;
}

}  // namespace

ValueId Builder::add(Node node, std::vector<Type> results) {
  if (origin_ >= 0) node.origin = origin_;
  if (node.can_fail()) {
    const bool effectful = !results.empty() && results.back().dtype == DType::Token;
    const ValueId first = graph_.append(std::move(node), std::move(results));
    if (effectful) graph_.token = static_cast<ValueId>(graph_.values.size()) - 1;
    return first;
  }
  if (const ValueId simpler = simplify(node, results[0]); simpler != kNoValue) return simpler;

  const uint64_t hash = hash_of(node, results[0]);
  // A product that comes again after others is a checkpoint's, which is redone to save memory.
  const bool is_product = node.prim >= Prim::Matmul && node.prim <= Prim::AttentionBackward;
  for (auto [it, end] = by_hash_.equal_range(hash); it != end; ++it) {
    if (is_product && it->second != last_product_) continue;
    const Node& old = graph_.nodes[it->second];
    if (old.prim == node.prim && old.operands == node.operands && old.attrs == node.attrs &&
        graph_.type(old.result) == results[0]) {
      return old.result;
    }
  }
  if (is_product) last_product_ = static_cast<int32_t>(graph_.nodes.size());
  // Each Undefined is about to be written, and a shared one would have to be copied first.
  if (node.prim != Prim::Undefined) by_hash_.emplace(hash, graph_.nodes.size());
  return graph_.append(std::move(node), std::move(results));
}

ValueId Builder::add(Prim prim, std::vector<ValueId> operands, Type result, Dims attrs) {
  std::vector<Type> results;
  results.push_back(std::move(result));
  return add({prim, std::move(operands), std::move(attrs)}, std::move(results));
}

ValueId Builder::constant(DType dtype, double value) {
  if (!is_float(dtype)) return integer(dtype, static_cast<int64_t>(value));
  if (is_half(dtype)) return add(Prim::Convert, {constant(DType::F32, value)}, {dtype, {}});
  if (dtype == DType::F32) value = static_cast<float>(value);
  return add(Prim::Constant, {}, {dtype, {}}, {std::bit_cast<int64_t>(value)});
}

ValueId Builder::integer(DType dtype, int64_t value) {
  if (is_float(dtype)) return constant(dtype, static_cast<double>(value));
  return add(Prim::Constant, {}, {dtype, {}}, {value});
}

ValueId Builder::view(ValueId x, const Strided& region, ValueId shift) {
  std::vector<ValueId> operands{x};
  if (shift != kNoValue) operands.push_back(shift);
  return add(Prim::View, std::move(operands), {graph_.type(x).dtype, region.shape},
             region_attrs(region));
}

ValueId Builder::write(ValueId x, ValueId update, const Strided& region, ValueId shift) {
  std::vector<ValueId> operands{x, update};
  if (shift != kNoValue) operands.push_back(shift);
  return add(Prim::Write, std::move(operands), type(x), region_attrs(region));
}

ValueId Builder::reshape(ValueId x, const Dims& shape) {
  return graph_.type(x).shape == shape ? x : view(x, {shape, row_major_strides(shape)});
}

ValueId Builder::token() {
  if (graph_.token == kNoValue) graph_.token = add(Prim::Token, {}, {DType::Token, {}});
  return graph_.token;
}

void Builder::check(ValueId ok) {
  if (checked_.insert(ok).second) add(Prim::Check, {token(), ok}, {DType::Token, {}});
}

std::vector<ValueId> Builder::import(const Graph& other, const Substitute& substitute) {
  std::vector<ValueId> image(other.values.size(), kNoValue);
  for (const Node& node : other.nodes) {
    std::vector<ValueId> operands = node.operands;
    for (ValueId& operand : operands) operand = image[operand];
    ValueId first = substitute(node, operands);
    if (node.prim == Prim::Check) check(operands[1]);
    if (node.prim == Prim::Token || node.prim == Prim::Check) first = token();
    if (first == kNoValue) {
      first = add({node.prim, std::move(operands), node.attrs, node.callee, node.origin},
                  other.result_types(node));
    }
    for (int i = 0; i < node.result_count; ++i) image[node.result + i] = first + i;
  }
  std::vector<ValueId> outputs = other.outputs;
  for (ValueId& output : outputs) output = image[output];
  return outputs;
}

Graph Builder::finish(std::vector<ValueId> outputs) && {
  graph_.outputs = std::move(outputs);
  return std::move(graph_);
}

}  // namespace tarry::ir
