#include "trace/tape/lowerer.h"

#include "ir/expr.h"
#include "ir/passes.h"
#include "ir/ragged.h"

namespace tarry::trace {

using ir::DType;
using ir::Prim;
using ir::ValueId;

namespace {

constexpr size_t kUsualNodesPerOp = 8;

ir::Dims stored_shape(const ir::Strided& layout) {
  return layout.is_contiguous() ? layout.shape
                                : ir::permuted(layout.shape, ir::memory_order(layout.strides));
}

// No lowering takes such an op, and a compiled model has no host to call.
bool gives_only_empty_tensors(const Entry& entry) {
  const std::vector<const TensorType*> outputs = entry.signature->outputs();
  return !entry.signature->external && !outputs.empty() &&
         std::ranges::all_of(outputs, [](const TensorType* x) { return x->span_bytes() == 0; });
}

}  // namespace

TensorType in_ir(const TensorType& type) {
  if (type.dtype || type.part) return type.as_reals();
  return {DType::U8, type.dtype_name, 1, type.in_bytes()};
}

Lowerer::Lowerer(const Tape& tape, Target target, const Sample& sample)
    : tape_(tape),
      target_(target),
      sample_(sample),
      slots_(tape.slots()),
      current_(slots_.size(), ir::kNoValue) {
  if (sample_.runtime_scalars.empty()) sample_.runtime_scalars = tape.runtime_scalars();
  if (is_for_cpu_engine()) sample_.placement = {};
  if (target == Target::Accelerator) find_shapes();
}

// The first use of a storage may be of only a part of it.
void Lowerer::find_shapes() {
  shapes_.resize(slots_.size());
  for (const Entry& entry : tape_.entries()) {
    const auto slots = tape_.operands(entry);
    for (size_t i = 0; i < slots.size(); ++i) {
      const TensorType& type = entry.signature->operands[i].type;
      if (shapes_[slots[i]] == nullptr && type.dtype && !type.part &&
          type.fills(bytes_of(slots[i])))
        shapes_[slots[i]] = &type;
    }
  }
}

void Lowerer::add_entries(const std::vector<bool>& wanted, bool with_effects) {
  const std::vector<bool> needed = tape_.needed_entries(wanted, with_effects);
  builder_.reserve(kUsualNodesPerOp * needed.size());
  std::vector<TapeLoop> loops;
  if (!is_for_cpu_engine() && !tape_.iteration_marks.empty() && seed_ == ir::kNoValue) {
    std::vector<bool> inlined;
    for (const Entry& entry : tape_.entries()) inlined.push_back(is_inlined(entry));
    loops = find_loops(tape_, sample_, wanted, needed, inlined);
  }
  auto loop = loops.begin();
  for (int e = 0; e < std::ssize(needed); ++e) {
    builder_.set_origin(e);
    const Entry& entry = tape_.entries()[e];
    if (loop != loops.end() && loop->first == e) {
      add_loop(*loop, needed);
      e += loop->count * loop->period - 1;
      ++loop;
    } else if (needed[e] && !(target_ == Target::Compiled && gives_only_empty_tensors(entry))) {
      is_inlined(entry) ? inline_fragment(entry) : call_host(entry);
    }
  }
}

int Lowerer::slot_of(const LazyStorage& storage) {
  if (numbers_.empty()) {
    for (int s = 0; s < std::ssize(slots_); ++s) numbers_[slots_[s].storage.get()] = s;
  }
  const auto [entry, added] = numbers_.try_emplace(&storage, slots_.size());
  if (added) {
    slots_.push_back({nullptr, storage.bytes, storage.future != nullptr});
    current_.push_back(ir::kNoValue);
    const ir::Sharding* const sharding = sharding_of(storage);
    if (sharding != nullptr && sharding->devices.size() > 1) {
      sample_.placement.shardings.resize(slots_.size());
      sample_.placement.shardings.back() = sharding;
      sample_.placement.partitions = static_cast<int>(sharding->devices.size());
    }
  }
  return entry->second;
}

ValueId Lowerer::output(int slot) {
  storage(slot, {DType::U8, {}, 1});
  shard(slot);
  return current_[slot];
}

ValueId Lowerer::read(const Root& root) {
  const TensorType type = in_ir(root.type);
  ir::Strided region = type.layout;
  region.offset =
      region.span() == 0 ? 0 : root.offset * root.type.element_bytes / type.element_bytes;
  return builder_.view(storage_as(slot_of(*root.storage), type), region);
}

ir::Graph Lowerer::finish(const ir::ValueIds& outputs) && {
  ir::Graph graph = ir::remove_dead_code(std::move(builder_).finish(outputs));
  graph = ir::hoist_failures(ir::hoist_overtaken_views(std::move(graph)));
  graph.sizes = tape_.sizes;
  graph.placement = std::move(sample_.placement);
  ir::verify(graph);
  return graph;
}

// The operands must be views of their storages' values. An offset counts complex numbers where the
// IR sees pairs of reals, so a complex operand must span its whole storage.
bool Lowerer::is_inlined(const Entry& entry) const {
  if (!entry.signature->fragment ||
      (target_ == Target::Host && entry.signature->is_quicker_on_host))
    return false;
  // A sharded program has one replica, so a collective of a process group runs between its parts.
  if (entry.signature->external && sample_.placement.partitions > 1) return false;
  const auto slots = tape_.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    const TensorType& type = entry.signature->operands[i].type;
    if (bytes_of(slots[i]) % type.element_bytes != 0) return false;
    if (type.part && type.span_bytes() != bytes_of(slots[i])) return false;
  }
  return true;
}

// The type of a storage's whole value, for an op that sees it as `use`.
ir::Type Lowerer::whole(int slot, const TensorType& use) const {
  if (!is_for_cpu_engine() && use.fills(bytes_of(slot)))
    return {*use.dtype, stored_shape(use.layout)};
  const TensorType* const other = slot < std::ssize(shapes_) ? shapes_[slot] : nullptr;
  if (other != nullptr && other->dtype == use.dtype)
    return {*use.dtype, stored_shape(other->layout)};
  const DType dtype = bytes_of(slot) % use.element_bytes == 0 ? *use.dtype : DType::U8;
  return {dtype, {bytes_of(slot) / size_of(dtype)}};
}

// The slot's value in whatever dtype it has.
ValueId Lowerer::storage(int slot, const TensorType& use) {
  if (current_[slot] != ir::kNoValue) return current_[slot];
  const ir::Sharding* const sharding = sample_.placement.of(slot);
  const ir::Type type = sharding != nullptr ? sharding->type : whole(slot, use);
  return current_[slot] = slots_[slot].is_input && loop_ == nullptr
                              ? builder_.add(Prim::Input, {}, type, {slot})
                              : builder_.add(Prim::Undefined, {}, type);
}

ValueId Lowerer::storage_as(int slot, const TensorType& use) {
  const ValueId value = storage(slot, use);
  if (builder_.graph().type(value).dtype == use.dtype) return value;
  return builder_.add(Prim::Bitcast, {value}, whole(slot, use));
}

// The same bytes.
ValueId Lowerer::as(ValueId value, const ir::Type& type) {
  return builder_.add(Prim::Bitcast, {value}, type);
}

// Gives the slot's current value the sharding of its storage, if that has one.
void Lowerer::shard(int slot) {
  const ir::Sharding* const sharding = sample_.placement.of(slot);
  if (sharding == nullptr) return;
  const ir::Dims id{sharding->id};
  const ir::Node& source = builder_.graph().producer(current_[slot]);
  if (source.prim == Prim::Shard && source.attrs == id) return;
  current_[slot] =
      builder_.add(Prim::Shard, {as(current_[slot], sharding->type)}, sharding->type, id);
}

// Where an operand lies in its storage: a layout, and a run-time offset. One that spans the whole
// storage can only start at 0, and needs none.
std::pair<ir::Strided, ValueId> Lowerer::place(const Entry& entry, int64_t i,
                                               const TensorType& type) {
  const int slot = tape_.operands(entry)[i];
  if (type.span_bytes() == bytes_of(slot)) return {type.layout, ir::kNoValue};
  const auto index = static_cast<int>(entry.first_runtime_scalar + i);
  // Loops take such rows of their data one after another.
  const bool is_rows =
      slots_[slot].is_input && type.layout.is_contiguous() && sample_.placement.of(slot) == nullptr;
  const bool is_fixed = has_constant_scalars() ||
                        (target_ == Target::Accelerator && !is_rows && sample_.may_assume(index));
  const bool counts = loop_ != nullptr &&
                      loop_->steps[index - tape_.entries()[loop_->first].first_runtime_scalar] != 0;
  if (!is_fixed || counts) return {type.layout, runtime_scalar(index, {DType::I64, {}})};
  assumptions.push_back({index, -1, static_cast<uint64_t>(sample_.runtime_scalars[index])});
  return {{type.layout.shape, type.layout.strides, sample_.runtime_scalars[index]}, ir::kNoValue};
}

ValueId Lowerer::runtime_scalar(int64_t index, const ir::Type& type, bool is_fixed) {
  const ValueId first =
      has_constant_scalars() || is_fixed
          ? builder_.add(Prim::Constant, {}, type, {sample_.runtime_scalars[index]})
          : builder_.add(Prim::Scalar, {}, type, {index});
  const uint64_t step =
      loop_ != nullptr ? loop_->steps[index - tape_.entries()[loop_->first].first_runtime_scalar]
                       : 0;
  if (step == 0) return first;
  const ir::Expr by(builder_, builder_.integer(DType::I64, static_cast<int64_t>(step)));
  return (ir::Expr(builder_, first) + ir::Expr(builder_, iteration_) * by).id();
}

ValueId Lowerer::scalar(const Entry& entry, int64_t index, const ir::Type& type) {
  const Signature& signature = *entry.signature;
  const ValueId value =
      runtime_scalar(entry.first_runtime_scalar + std::ssize(signature.operands) + index, type,
                     signature.has_fixed_scalars);
  if (const int64_t part = index - signature.draw_scalar;
      target_ == Target::Compiled && signature.draw_scalar >= 0 && (part == 0 || part == 1)) {
    // A dry run's key is 0, and its counters start at 0.
    const ir::Expr start(builder_, builder_.add(Prim::Scalar, {}, type, {part}));
    return (start + ir::Expr(builder_, value)).id();
  }
  if (seed_ == ir::kNoValue || signature.draw_scalar < 0) return value;
  if (index == signature.draw_scalar) return seed_;
  if (index != signature.draw_scalar + 1) return value;
  // A key has 32 bits, so the rest of the seed picks where the counters start.
  const ir::Expr high_bits(builder_, builder_.integer(DType::I64, ~int64_t{UINT32_MAX}));
  return (ir::Expr(builder_, value) + (ir::Expr(builder_, seed_) & high_bits)).id();
}

ValueId Lowerer::in_memory_order(ValueId value, const TensorType& type) {
  if (type.layout.is_contiguous()) return value;
  return ir::Expr(builder_, value).permute(ir::memory_order(type.layout.strides)).id();
}

void Lowerer::inline_fragment(const Entry& entry) {
  const Signature& signature = *entry.signature;
  const ir::Graph& fragment = *signature.fragment;
  const auto slots = tape_.operands(entry);
  const ir::ValueIds outputs =
      builder_.import(fragment, [&](const ir::Node& node, const ir::ValueIds& operands) {
        if (node.prim == Prim::Scalar)
          return scalar(entry, node.attrs[0], fragment.type(node.result));
        if (!is_for_cpu_engine() && ir::is_ragged(node.prim))
          return ir::with_fixed_sizes(builder_, node, operands);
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
    if (type.fills(bytes_of(slots[i]))) shard(slots[i]);
  }
  const auto results = tape_.results(entry);
  for (size_t i = 0; i < results.size(); ++i) {
    current_[results[i]] = in_memory_order(*output++, signature.results[i].as_reals());
    shard(results[i]);
  }
}

void Lowerer::call_host(const Entry& entry) {
  const Signature& signature = *entry.signature;
  const auto slots = tape_.operands(entry);
  const auto results = tape_.results(entry);
  ir::Node node{Prim::HostCall, {}, {entry.first_runtime_scalar}, entry.signature};
  std::vector<ir::Type> types;
  std::vector<int> targets;
  for (int i = 0; i < std::ssize(slots); ++i) {
    const TensorType type = in_ir(signature.operands[i].type);
    const ValueId value = storage(slots[i], type);
    const bool has_shape =
        target_ == Target::Standalone && builder_.type(value).dtype == type.dtype;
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
  for (int slot : targets) {
    current_[slot] = next++;
    shard(slot);
  }
}

}  // namespace tarry::trace
