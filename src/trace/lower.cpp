// Mutation ends here. Each slot has a current value whose row-major elements are the storage's
// contents; an operand is a View of that value, and an update replaces it by a Write.
#include "trace/lower.h"

#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry::trace {
namespace {

using ir::DType;
using ir::Prim;
using ir::ValueId;

class Lowerer {
 public:
  explicit Lowerer(const Tape& tape) : tape_(tape), current_(tape.slots().size(), ir::kNoValue) {}

  ir::Graph run(const std::vector<bool>& wanted, bool with_effects) && {
    const std::vector<bool> needed = tape_.needed_entries(wanted, with_effects);
    for (int e = 0; e < std::ssize(needed); ++e) {
      if (!needed[e]) continue;
      const Entry& entry = tape_.entries()[e];
      builder_.set_origin(e);
      const std::optional<ir::Graph>& fragment = entry.signature->fragment;
      fragment&& fits_storages(entry) ? inline_fragment(entry, *fragment) : call_host(entry);
    }
    std::vector<ValueId> outputs;
    for (size_t s = 0; s < wanted.size(); ++s) {
      if (wanted[s]) outputs.push_back(current_[s]);
    }
    return std::move(builder_).finish(std::move(outputs));
  }

 private:
  int64_t bytes_of(int slot) const { return tape_.slots()[slot].cell->bytes; }

  bool fits_storages(const Entry& entry) const {
    const auto slots = tape_.operands(entry);
    for (size_t i = 0; i < slots.size(); ++i) {
      if (bytes_of(slots[i]) % entry.signature->operands[i].type.element_bytes != 0) return false;
    }
    return true;
  }

  ir::Type flat(int slot, DType dtype) const { return {dtype, {bytes_of(slot) / size_of(dtype)}}; }

  // The slot's value in whatever dtype it has, or else in `dtype`.
  ValueId storage(int slot, DType dtype) {
    if (current_[slot] != ir::kNoValue) return current_[slot];
    const ir::Type type = flat(slot, bytes_of(slot) % size_of(dtype) == 0 ? dtype : DType::U8);
    return current_[slot] = tape_.slots()[slot].is_input
                                ? builder_.add(Prim::Input, {}, type, {slot})
                                : builder_.add(Prim::Undefined, {}, type);
  }

  ValueId storage_as(int slot, DType dtype) {
    const ValueId value = storage(slot, dtype);
    if (builder_.graph().type(value).dtype == dtype) return value;
    return builder_.add(Prim::Bitcast, {value}, flat(slot, dtype));
  }

  // An operand that spans its storage can only start at 0.
  ValueId shift(const Entry& entry, int64_t i) {
    if (entry.signature->operands[i].type.span_bytes() == bytes_of(tape_.operands(entry)[i])) {
      return ir::kNoValue;
    }
    return builder_.add(Prim::Scalar, {}, {DType::I64, {}}, {entry.first_word + i});
  }

  ValueId in_memory_order(ValueId value, const TensorType& type) {
    if (type.layout.is_contiguous()) return value;
    return ir::Expr(builder_, value).permute(ir::memory_order(type.layout.strides)).id();
  }

  void inline_fragment(const Entry& entry, const ir::Graph& fragment) {
    const Signature& signature = *entry.signature;
    const auto slots = tape_.operands(entry);
    const std::vector<ValueId> outputs =
        builder_.import(fragment, [&](const ir::Node& node, const auto&) {
          const ir::Type& type = fragment.type(node.result);
          if (node.prim == Prim::Scalar) {
            return builder_.add(Prim::Scalar, {}, type,
                                {entry.first_word + std::ssize(slots) + node.attrs[0]});
          }
          if (node.prim != Prim::Input) return ir::kNoValue;
          const int64_t i = node.attrs[0];
          const ValueId base = storage_as(slots[i], type.dtype);
          return builder_.view(base, signature.operands[i].type.layout, shift(entry, i));
        });

    auto output = outputs.begin();
    for (int i = 0; i < std::ssize(slots); ++i) {
      const Operand& operand = signature.operands[i];
      if (!operand.written) continue;
      const ValueId update = *output++;
      const ValueId at = shift(entry, i);
      current_[slots[i]] = at == ir::kNoValue && operand.type.layout.is_dense()
                               ? in_memory_order(update, operand.type)
                               : builder_.write(storage_as(slots[i], builder_.type(update).dtype),
                                                update, operand.type.layout, at);
    }
    const auto results = tape_.results(entry);
    for (size_t i = 0; i < results.size(); ++i) {
      current_[results[i]] = in_memory_order(*output++, signature.results[i]);
    }
  }

  void call_host(const Entry& entry) {
    const Signature& signature = *entry.signature;
    const auto slots = tape_.operands(entry);
    const auto results = tape_.results(entry);
    ir::Node node{Prim::HostCall, {}, {entry.first_word}, entry.signature};
    std::vector<ir::Type> types;
    std::vector<int> targets;
    for (int i = 0; i < std::ssize(slots); ++i) {
      node.operands.push_back(
          storage(slots[i], signature.operands[i].type.dtype.value_or(DType::U8)));
      if (!signature.operands[i].written) continue;
      node.attrs.push_back(i);
      types.push_back(builder_.type(node.operands.back()));
      targets.push_back(slots[i]);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      types.push_back(flat(results[i], signature.results[i].dtype.value_or(DType::U8)));
      targets.push_back(results[i]);
    }
    if (signature.effectful) {
      node.operands.push_back(builder_.token());
      types.push_back({DType::Token, {}});
    }
    ValueId next = builder_.add(std::move(node), std::move(types));
    for (int slot : targets) current_[slot] = next++;
  }

  const Tape& tape_;
  ir::Builder builder_;
  std::vector<ValueId> current_;
};

}  // namespace

ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, bool with_effects) {
  ir::Graph graph =
      ir::hoist_failures(ir::remove_dead_code(Lowerer(tape).run(wanted, with_effects)));
  ir::verify(graph);
  return graph;
}

}  // namespace tarry::trace
