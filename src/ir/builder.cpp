#include "ir/builder.h"

#include <bit>
#include <utility>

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

ValueId Builder::add(Node node, std::span<const Type> results) {
  if (origin_ >= 0) node.origin = origin_;
  if (node.family() == Family::Effect) {
    const bool effectful = !results.empty() && results.back().dtype == DType::Token;
    const ValueId first = graph_.append(std::move(node), results);
    if (effectful) graph_.token = static_cast<ValueId>(graph_.values.size()) - 1;
    return first;
  }
  if (const ValueId simpler = simplify(node, results[0]); simpler != kNoValue) return simpler;

  // Each Undefined is about to be written, and a shared one would have to be copied first.
  if (node.prim == Prim::Undefined) return graph_.append(std::move(node), results);

  Entry& entry = entry_for(node, results[0]);
  // A matmul that comes again after others is a checkpoint's, which is redone to save memory.
  const bool is_product = node.prim >= Prim::Matmul && node.prim <= Prim::AttentionBackward;
  if (entry.node >= 0 && (!is_product || entry.node == last_product_))
    return graph_.nodes[entry.node].result;
  entry.node = static_cast<int32_t>(graph_.nodes.size());
  if (is_product) last_product_ = entry.node;
  return graph_.append(std::move(node), results);
}

// That of an equal node, or else a free one.
Builder::Entry& Builder::entry_for(const Node& node, const Type& result) {
  const auto search = [&](uint32_t hash, const auto& matches) -> Entry& {
    size_t i = hash & (table_.size() - 1);
    while (table_[i].node >= 0 && !matches(table_[i])) i = (i + 1) & (table_.size() - 1);
    table_[i].hash = hash;
    return table_[i];
  };
  if (2 * graph_.nodes.size() >= table_.size()) {
    const size_t size = std::bit_ceil(4 * graph_.nodes.size() + 32);
    for (const Entry old : std::exchange(table_, std::vector<Entry>(size))) {
      if (old.node >= 0) search(old.hash, [](const Entry&) { return false; }) = old;
    }
  }
  const auto hash = static_cast<uint32_t>(hash_of(node, result));
  return search(hash, [&](const Entry& entry) {
    const Node& old = graph_.nodes[entry.node];
    return entry.hash == hash && old.prim == node.prim && old.operands == node.operands &&
           old.attrs == node.attrs && graph_.type(old.result) == result;
  });
}

ValueId Builder::add(Prim prim, ValueIds operands, Type result, Dims attrs) {
  return add({prim, std::move(operands), std::move(attrs)}, {&result, 1});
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
  ValueIds operands{x};
  if (shift != kNoValue) operands.push_back(shift);
  return add(Prim::View, std::move(operands), {graph_.type(x).dtype, region.shape},
             region_attrs(region));
}

ValueId Builder::write(ValueId x, ValueId update, const Strided& region, ValueId shift) {
  ValueIds operands{x, update};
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

ValueIds Builder::import(const Graph& other, const Substitute& substitute) {
  SmallVector<ValueId, 64> new_id(other.values.size(), kNoValue);
  for (const Node& node : other.nodes) {
    ValueIds operands = node.operands;
    for (ValueId& operand : operands) operand = new_id[operand];
    ValueId first = substitute(node, operands);
    if (node.prim == Prim::Check) check(operands[1]);
    if (node.prim == Prim::Token || node.prim == Prim::Check) first = token();
    if (first == kNoValue) {
      Node copy{node.prim, std::move(operands), node.attrs, node.callee, node.origin};
      first = node.result_count == 1 ? add(std::move(copy), {&other.type(node.result), 1})
                                     : add(std::move(copy), other.result_types(node));
    }
    for (int i = 0; i < node.result_count; ++i) new_id[node.result + i] = first + i;
  }
  ValueIds outputs = other.outputs;
  for (ValueId& output : outputs) output = new_id[output];
  return outputs;
}

Graph Builder::finish(const ValueIds& outputs) && {
  graph_.outputs.assign(outputs.begin(), outputs.end());
  return std::move(graph_);
}

}  // namespace tarry::ir
