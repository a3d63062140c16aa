#include "cpu/program.h"

namespace tarry::cpu {

using runtime::BufferRef;

Program::Program(const MemoryPlan& plan, const std::vector<ir::ValueId>& outputs,
                 std::vector<std::vector<Action>> actions)
    : blocks_(plan.blocks), arena_bytes_(plan.arena_bytes), steps_(actions.size()) {
  for (size_t s = 0; s < steps_.size(); ++s) steps_[s].actions = std::move(actions[s]);
  for (BlockId id = 0; id < std::ssize(blocks_); ++id) {
    const Block& block = blocks_[id];
    if (block.donated_at >= 0) steps_[block.donated_at].donated.push_back(id);
    if (block.kind == Block::Adopted && block.last_step < std::ssize(steps_)) {
      steps_[block.last_step].released.push_back(id);
    }
  }
  for (ir::ValueId output : outputs) outputs_.push_back(plan.block_of[output]);
}

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  // All that can be allocated up front is, so that running out of memory finds the inputs whole.
  Run run{arguments.words, std::vector<std::byte*>(blocks_.size()),
          std::vector<BufferRef>(blocks_.size())};
  const BufferRef arena = runtime::allocate(arena_bytes_);
  for (BlockId id = 0; id < std::ssize(blocks_); ++id) {
    const Block& block = blocks_[id];
    if (block.kind == Block::Arena) run.addresses[id] = arena->data() + block.offset;
    if (block.kind == Block::Output) run.adopt(id, runtime::allocate(block.bytes));
    if (block.kind == Block::Input) {
      BufferRef& input = *arguments.inputs[block.input];
      if (block.donated_at >= 0) runtime::make_exclusive(input);
      run.addresses[id] = input->data();
    }
  }

  for (const Step& step : steps_) {
    for (BlockId id : step.donated)
      run.buffers[id] = std::move(*arguments.inputs[blocks_[id].input]);
    for (const Action& action : step.actions) action(run);
    for (BlockId id : step.released) run.buffers[id].reset();
  }

  std::vector<BufferRef> outputs;
  outputs.reserve(outputs_.size());
  for (BlockId id : outputs_) {
    outputs.push_back(run.buffers[id] ? run.buffers[id] : *arguments.inputs[blocks_[id].input]);
  }
  return outputs;
}

}  // namespace tarry::cpu
