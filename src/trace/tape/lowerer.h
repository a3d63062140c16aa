// Mutation ends here. Each slot has a current value whose row-major elements are the storage's
// contents; an operand is a View of that value, and an update replaces it by a Write.
#pragma once

#include <unordered_map>

#include "ir/builder.h"
#include "trace/tape/loops.h"

namespace tarry::trace {

class Lowerer {
 public:
  enum class Target : uint8_t {
    Host,         // storages are flat, and every runtime scalar is an argument
    Accelerator,  // storages have shapes and shardings, and some runtime scalars are assumed
    Standalone,   // likewise, and every runtime scalar is a constant
    Compiled,     // storages are flat, and the only runtime scalars are those of the generator
  };

  Lowerer(const Tape& tape, Target target, const Sample& sample);

  // Has the random ops take their key from this int64 input, and not from their runtime scalars.
  void take_seed(int input) {
    seed_ = builder_.add(ir::Prim::Input, {}, {ir::DType::I64, {}}, {input});
  }
  void add_entries(const std::vector<bool>& wanted, bool with_effects);
  int slot_of(const LazyStorage& storage);
  // The slot's last value.
  ir::ValueId output(int slot);
  ir::ValueId read(const Root& root);
  ir::Graph finish(const ir::ValueIds& outputs) &&;

  std::vector<Assumption> assumptions;

 private:
  int64_t bytes_of(int slot) const { return slots_[slot].bytes; }
  bool is_for_cpu_engine() const { return target_ == Target::Host || target_ == Target::Compiled; }
  bool has_constant_scalars() const {
    return target_ == Target::Standalone || target_ == Target::Compiled;
  }
  bool is_inlined(const Entry& entry) const;
  void find_shapes();
  ir::Type whole(int slot, const TensorType& use) const;
  ir::ValueId storage(int slot, const TensorType& use);
  ir::ValueId storage_as(int slot, const TensorType& use);
  ir::ValueId as(ir::ValueId value, const ir::Type& type);
  void shard(int slot);
  std::pair<ir::Strided, ir::ValueId> place(const Entry& entry, int64_t i, const TensorType& type);
  ir::ValueId runtime_scalar(int64_t index, const ir::Type& type, bool is_fixed = false);
  ir::ValueId scalar(const Entry& entry, int64_t index, const ir::Type& type);
  ir::ValueId in_memory_order(ir::ValueId value, const TensorType& type);
  void inline_fragment(const Entry& entry);
  void call_host(const Entry& entry);

  // lower_loop.cpp
  void add_loop(const TapeLoop& loop, const std::vector<bool>& needed);
  ir::Graph hoist_scalars(const ir::Graph& body, ir::ValueIds& operands);

  const Tape& tape_;
  Target target_;
  Sample sample_;
  std::vector<Slot> slots_;
  std::vector<const TensorType*> shapes_;  // by slot: a use that covers it, if there is one
  std::unordered_map<const LazyStorage*, int> numbers_;
  ir::Builder builder_;
  std::vector<ir::ValueId> current_;
  ir::ValueId seed_ = ir::kNoValue;

  // While it lowers the body of a loop: that loop, and the iteration's number.
  const TapeLoop* loop_ = nullptr;
  ir::ValueId iteration_ = ir::kNoValue;
};

// A dtype that the IR lacks is moved as bytes, each element being a row of them.
TensorType in_ir(const TensorType& type);

}  // namespace tarry::trace
