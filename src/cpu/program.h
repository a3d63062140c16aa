// A compiled graph: a list of actions on blocks of memory.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "cpu/fusion/kernel.h"
#include "cpu/fusion/memory_plan.h"
#include "runtime/backend.h"
#include "runtime/derivatives.h"

namespace tarry::cpu {

// The state of one run.
struct Run {
  const runtime::Arguments& given;
  std::span<const runtime::Word> words;
  std::vector<std::byte*> addresses;                   // by block
  std::vector<runtime::BufferRef> buffers;             // by block, for those that the run owns
  std::map<ir::ValueId, runtime::Derivatives> packed;  // of weights that many products share

  // Kept from action to action, to save allocating them.
  std::vector<int64_t> arguments;
  std::vector<std::byte*> pointers;
  std::vector<runtime::BufferRef> results;

  void adopt(BlockId block, runtime::BufferRef buffer) {
    addresses[block] = buffer->data();
    buffers[block] = std::move(buffer);
  }
};

// A place in memory, found when the program runs.
struct Address {
  BlockId block;
  int64_t bytes = 0;
  int shift_word = -1;
  int element_bytes = 0;

  std::byte* in(const Run& run) const {
    return run.addresses[block] + bytes + shift_in(run.words, shift_word) * element_bytes;
  }
};

using Action = std::function<void(Run&)>;

class Program final : public runtime::Executable {
 public:
  struct Step {
    runtime::StepInfo info;
    std::vector<Action> actions;
    std::vector<BlockId> donated;  // inputs that it is the first to overwrite
    std::vector<BlockId> released;
  };

  // Takes the plan's steps with their info and actions, and works out the rest.
  Program(const MemoryPlan& plan, const std::vector<ir::ValueId>& outputs, std::vector<Step> steps);

  std::vector<runtime::BufferRef> run(const runtime::Arguments& arguments) const override;
  runtime::MemoryUse memory() const override;

 private:
  std::vector<Block> blocks_;
  size_t arena_bytes_;
  std::vector<Step> steps_;
  std::vector<BlockId> outputs_;
};

}  // namespace tarry::cpu
