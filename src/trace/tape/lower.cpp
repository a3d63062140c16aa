// Mutation ends here. Each slot has a current value whose row-major elements are the storage's
// contents; an operand is a View of that value, and an update replaces it by a Write.
#include "trace/tape/lower.h"

#include <unordered_map>

#include "ir/expr.h"
#include "ir/passes.h"

namespace tarry::trace {
namespace {

using ir::DType;
using ir::Prim;
using ir::ValueId;

constexpr size_t kUsualNodesPerOp = 8;

// A dtype that the IR lacks is moved as bytes, each element being a row of them.
TensorType in_ir(const TensorType& type) {
  if (type.dtype || type.part) return type.as_reals();
  return {DType::U8, type.dtype_name, 1, type.in_bytes()};
}

ir::Dims stored_shape(const ir::Strided& layout) {
  return layout.is_contiguous() ? layout.shape
                                : ir::permuted(layout.shape, ir::memory_order(layout.strides));
}

class Lowerer {
 public:
  Lowerer(const Tape& tape, bool standalone)
      : tape_(tape),
        standalone_(standalone),
        slots_(tape.slots()),
        current_(slots_.size(), ir::kNoValue) {}

  void add_entries(const std::vector<bool>& wanted, bool with_effects, bool is_on_host = false) {
    const std::vector<bool> needed = tape_.needed_entries(wanted, with_effects);
    builder_.reserve(kUsualNodesPerOp * needed.size());
    for (int e = 0; e < std::ssize(needed); ++e) {
      if (!needed[e]) continue;
      const Entry& entry = tape_.entries()[e];
      builder_.set_origin(e);
      const bool prefers_call = is_on_host && entry.signature->is_quicker_on_host;
      if (entry.signature->fragment && !prefers_call && fits_storages(entry)) {
        inline_fragment(entry);
      } else {
        call_host(entry);
      }
    }
  }

  int slot_of(const LazyStorage& storage) {
    if (numbers_.empty()) {
      for (int s = 0; s < std::ssize(slots_); ++s) numbers_[slots_[s].storage.get()] = s;
    }
    const auto [entry, added] = numbers_.try_emplace(&storage, slots_.size());
    if (added) {
      slots_.push_back({nullptr, storage.bytes, storage.future != nullptr});
      current_.push_back(ir::kNoValue);
    }
    return entry->second;
  }

  ValueId current(size_t slot) { return storage(static_cast<int>(slot), {DType::U8, {}, 1}); }

  ValueId read(const Root& root) {
    const TensorType type = in_ir(root.type);
    ir::Strided region = type.layout;
    region.offset =
        region.span() == 0 ? 0 : root.offset * root.type.element_bytes / type.element_bytes;
    return builder_.view(storage_as(slot_of(*root.storage), type), region);
  }

  ir::Graph finish(const ir::ValueIds& outputs) && {
    ir::Graph graph = ir::remove_dead_code(std::move(builder_).finish(outputs));
    graph = ir::hoist_failures(ir::hoist_overtaken_views(std::move(graph)));
    graph.sizes = tape_.sizes;
    ir::verify(graph);
    return graph;
  }

 private:
  int64_t bytes_of(int slot) const { return slots_[slot].bytes; }

  // Whether the operands can be views of their storages' values. An offset counts complex numbers
  // where the IR sees pairs of reals, so a complex operand must span its whole storage.
  bool fits_storages(const Entry& entry) const {
    const auto slots = tape_.operands(entry);
    for (size_t i = 0; i < slots.size(); ++i) {
      const TensorType& type = entry.signature->operands[i].type;
      if (bytes_of(slots[i]) % type.element_bytes != 0) return false;
      if (type.part && type.span_bytes() != bytes_of(slots[i])) return false;
    }
    return true;
  }

  // The type of a storage's whole value, for an op that sees it as `use`.
  ir::Type whole(int slot, const TensorType& use) const {
    if (standalone_ && use.fills(bytes_of(slot))) return {*use.dtype, stored_shape(use.layout)};
    const DType dtype = bytes_of(slot) % use.element_bytes == 0 ? *use.dtype : DType::U8;
    return {dtype, {bytes_of(slot) / size_of(dtype)}};
  }

  // The slot's value in whatever dtype it has.
  ValueId storage(int slot, const TensorType& use) {
    if (current_[slot] != ir::kNoValue) return current_[slot];
    return current_[slot] = slots_[slot].is_input
                                ? builder_.add(Prim::Input, {}, whole(slot, use), {slot})
                                : builder_.add(Prim::Undefined, {}, whole(slot, use));
  }

  ValueId storage_as(int slot, const TensorType& use) {
    const ValueId value = storage(slot, use);
    if (builder_.graph().type(value).dtype == use.dtype) return value;
    return builder_.add(Prim::Bitcast, {value}, whole(slot, use));
  }

  // Where an operand lies in its storage: a layout, and a run-time offset. One that spans the whole
  // storage can only start at 0, and needs none.
  std::pair<ir::Strided, ValueId> place(const Entry& entry, int64_t i, const TensorType& type) {
    if (type.span_bytes() == bytes_of(tape_.operands(entry)[i])) return {type.layout, ir::kNoValue};
    if (standalone_)
      return {{type.layout.shape, type.layout.strides, tape_.words()[entry.first_word + i]},
              ir::kNoValue};
    return {type.layout, word(entry.first_word + i, {DType::I64, {}})};
  }

  ValueId word(int64_t index, const ir::Type& type, bool is_fixed = false) {
    return standalone_ || is_fixed ? builder_.add(Prim::Constant, {}, type, {tape_.words()[index]})
                                   : builder_.add(Prim::Scalar, {}, type, {index});
  }

  ValueId in_memory_order(ValueId value, const TensorType& type) {
    if (type.layout.is_contiguous()) return value;
    return ir::Expr(builder_, value).permute(ir::memory_order(type.layout.strides)).id();
  }

  void inline_fragment(const Entry& entry) {
    const Signature& signature = *entry.signature;
    const ir::Graph& fragment = *signature.fragment;
    const auto slots = tape_.operands(entry);
    const ir::ValueIds outputs = builder_.import(fragment, [&](const ir::Node& node, const auto&) {
      if (node.prim == Prim::Scalar) {
        return word(entry.first_word + std::ssize(slots) + node.attrs[0],
                    fragment.type(node.result), signature.has_fixed_scalars);
      }
      if (node.prim != Prim::Input) return ir::kNoValue;
      const int64_t i = node.attrs[0];
      const TensorType type = signature.operands[i].in_fragment();
      const ValueId base = storage_as(slots[i], type);
      const auto [region, shift] = place(entry, i, type);
      return builder_.view(base, region, shift);
    });

    const ValueId* output = outputs.begin();
    for (int i = 0; i < std::ssize(slots); ++i) {
      if (!signature.operands[i].written) continue;
      const TensorType type = signature.operands[i].in_fragment();
      const ValueId update = *output++;
      const auto [region, shift] = place(entry, i, type);
      current_[slots[i]] = type.fills(bytes_of(slots[i]))
                               ? in_memory_order(update, type)
                               : builder_.write(storage_as(slots[i], type), update, region, shift);
    }
    const auto results = tape_.results(entry);
    for (size_t i = 0; i < results.size(); ++i) {
      current_[results[i]] = in_memory_order(*output++, signature.results[i].as_reals());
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
      const TensorType type = in_ir(signature.operands[i].type);
      const ValueId value = storage(slots[i], type);
      const bool has_shape = standalone_ && builder_.type(value).dtype == type.dtype;
      node.operands.push_back(has_shape ? builder_.reshape(value, whole(slots[i], type).shape)
                                        : value);
      if (!signature.operands[i].written) continue;
      node.attrs.push_back(i);
      types.push_back(builder_.type(node.operands.back()));
      targets.push_back(slots[i]);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      types.push_back(whole(results[i], in_ir(signature.results[i])));
      targets.push_back(results[i]);
    }
    if (signature.effectful) {
      node.operands.push_back(builder_.token());
      types.push_back({DType::Token, {}});
    }
    ValueId next = builder_.add(std::move(node), types);
    for (int slot : targets) current_[slot] = next++;
  }

  const Tape& tape_;
  bool standalone_;
  std::vector<Slot> slots_;
  std::unordered_map<const LazyStorage*, int> numbers_;
  ir::Builder builder_;
  std::vector<ValueId> current_;
};

}  // namespace

ir::Graph lower(const Tape& tape, const std::vector<bool>& wanted, const runtime::Backend& backend,
                bool with_effects) {
  Lowerer lowerer(tape, false);
  lowerer.add_entries(wanted, with_effects, backend.is_on_host());
  std::vector<ValueId> outputs;
  for (size_t s = 0; s < wanted.size(); ++s) {
    if (wanted[s]) outputs.push_back(lowerer.current(s));
  }
  return std::move(lowerer).finish(outputs);
}

ir::Graph lower_standalone(const Tape& tape, const std::vector<Root>& inputs,
                           const std::vector<Root>& results, bool with_effects) {
  Lowerer lowerer(tape, true);
  std::vector<bool> wanted(tape.slots().size());
  for (const Root& input : inputs) lowerer.read(input);
  for (const Root& result : results) {
    if (const int slot = lowerer.slot_of(*result.storage); slot < std::ssize(wanted))
      wanted[slot] = true;
  }
  lowerer.add_entries(wanted, with_effects);
  std::vector<ValueId> outputs;
  for (const Root& result : results) outputs.push_back(lowerer.read(result));
  return std::move(lowerer).finish(outputs);
}

std::vector<Root> roots_of(const Tape& tape, const std::vector<bool>& wanted) {
  std::vector<const TensorType*> last(wanted.size());
  for (const Entry& entry : tape.entries()) {
    const std::vector<const TensorType*> types = entry.signature->outputs();
    const std::vector<int32_t> slots = tape.outputs(entry);
    for (size_t i = 0; i < slots.size(); ++i) last[slots[i]] = types[i];
  }
  std::vector<Root> roots;
  for (size_t s = 0; s < wanted.size(); ++s) {
    if (!wanted[s]) continue;
    const Slot& slot = tape.slots()[s];
    Root& root = roots.emplace_back(Root{slot.storage.get(), *last[s], 0});
    if (!root.type.fills(slot.bytes))
      root.type.layout = {{slot.bytes / root.type.element_bytes}, {1}};
  }
  return roots;
}

}  // namespace tarry::trace
