// A compiled graph: a list of actions on blocks of memory.
#pragma once

#include <functional>
#include <vector>

#include "cpu/memory_plan.h"
#include "runtime/backend.h"

namespace tarry::cpu {

// The state of one run.
struct Run {
  const runtime::Arguments& given;
  std::span<const runtime::Word> words;
  std::vector<std::byte*> addresses;        // by block
  std::vector<runtime::BufferRef> buffers;  // by block, for those that the run owns

  // Kept from action to action, to save allocating them.
  std::vector<int64_t> arguments;
  std::vector<std::byte*> pointers;
  std::vector<runtime::BufferRef> results;

  void adopt(BlockId block, runtime::BufferRef buffer) {
    addresses[block] = buffer->data();
    buffers[block] = std::move(buffer);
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
