#include "cpu/program.h"

#include <algorithm>
#include <numeric>

namespace tarry::cpu {

using runtime::BufferRef;

Program::Program(const MemoryPlan& plan, const std::vector<ir::ValueId>& outputs,
                 std::vector<Step> steps)
    : blocks_(plan.blocks), arena_bytes_(plan.arena_bytes), steps_(std::move(steps)) {
  for (BlockId id = 0; id < std::ssize(blocks_); ++id) {
    const Block& block = blocks_[id];
    if (block.donated_at >= 0) steps_[block.donated_at].donated.push_back(id);
    if (block.kind == Block::Adopted && block.last_step < std::ssize(steps_)) {
      steps_[block.last_step].released.push_back(id);
    }
  }
  for (ir::ValueId output : outputs) outputs_.push_back(plan.block_of[output]);
}

runtime::MemoryUse Program::memory() const {
  runtime::MemoryUse use;
  std::vector<int64_t> change(steps_.size() + 1);
  for (const Block& block : blocks_) {
    const auto bytes = static_cast<int64_t>(block.bytes);
    const bool is_output = block.last_step == std::ssize(steps_);
    if (block.kind == Block::Input) use.inputs += bytes;
    if (is_output) use.outputs += bytes;
    if (is_output && block.kind == Block::Input) use.aliased += bytes;
    if (!is_output && block.kind == Block::Adopted) {
      change[block.first_step] += bytes;
      change[block.last_step + 1] -= bytes;
    }
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  use.temporaries = static_cast<int64_t>(arena_bytes_) + std::ranges::max(change);
  return use;
}

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  // All that can be allocated up front is, so that running out of memory finds the inputs whole.
  Run run{arguments, arguments.words, std::vector<std::byte*>(blocks_.size()),
          std::vector<BufferRef>(blocks_.size())};
  const BufferRef arena = runtime::allocate(arena_bytes_);
  for (BlockId id = 0; id < std::ssize(blocks_); ++id) {
    const Block& block = blocks_[id];
    if (block.kind == Block::Arena) run.addresses[id] = arena->data() + block.offset;
    if (block.kind == Block::Output) run.adopt(id, runtime::allocate(block.bytes));
    if (block.kind == Block::Input) {
      BufferRef& input = arguments.inputs[block.input];
      if (block.donated_at >= 0) runtime::make_exclusive(input);
      run.addresses[id] = input->data();
    }
  }

  for (const Step& step : steps_) {
    for (BlockId id : step.donated)
      run.buffers[id] = std::move(arguments.inputs[blocks_[id].input]);
    const auto act = [&] {
      for (const Action& action : step.actions) action(run);
    };
    arguments.monitor && !step.actions.empty() ? arguments.monitor(step.info, act) : act();
    for (BlockId id : step.released) run.buffers[id].reset();
  }

  std::vector<BufferRef> outputs;
  outputs.reserve(outputs_.size());
  for (BlockId id : outputs_) {
    outputs.push_back(run.buffers[id] ? run.buffers[id] : arguments.inputs[blocks_[id].input]);
  }
  return outputs;
}

}  // namespace tarry::cpu
