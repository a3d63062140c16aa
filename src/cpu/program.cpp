#include "cpu/program.h"

#include <algorithm>
#include <numeric>

#include "cpu/donation.h"
#include "cpu/support/team.h"
#include "runtime/pool.h"

namespace tarry::cpu {
namespace {

using runtime::BufferRef;

// Freed ranges do not always fit the next request, so allocators may map more than is in use.
constexpr int64_t kFragmentation = 2;

}  // namespace

Program::Program(const MemoryPlan& plan, const std::vector<ir::ValueId>& outputs,
                 std::vector<Step> steps, const Threads& threads)
    : allocations_(plan.allocations),
      arena_bytes_(plan.arena_bytes),
      steps_(std::move(steps)),
      threads_(threads) {
  for (AllocationId id = 0; id < std::ssize(allocations_); ++id) {
    const Allocation& allocation = allocations_[id];
    if (allocation.kind == Allocation::Dynamic && allocation.last_step < std::ssize(steps_))
      steps_[allocation.last_step].released.push_back(id);
  }
  for (ir::ValueId output : outputs) outputs_.push_back(plan.allocation_of[output]);
  estimate_bytes_to_finish();
}

// Goes from the last step to the first. Even where the total in use never rises again, the largest
// step may find no free range that fits it.
void Program::estimate_bytes_to_finish() {
  std::vector<int64_t> result_bytes(steps_.size());
  for (const Allocation& allocation : allocations_) {
    if (allocation.kind == Allocation::Dynamic)
      result_bytes[allocation.first_step] += static_cast<int64_t>(allocation.bytes);
  }
  int64_t rise = 0;  // from the total in use before this step to the highest total after that
  int64_t largest = 0;
  for (size_t s = steps_.size(); s-- > 0;) {
    Step& step = steps_[s];
    const int64_t allocated = result_bytes[s] + step.scratch_bytes;
    int64_t retained = result_bytes[s];
    for (AllocationId id : step.released) retained -= static_cast<int64_t>(allocations_[id].bytes);
    rise = std::max(allocated, retained + rise);
    largest = std::max(largest, allocated);
    if (largest > 0)
      step.bytes_to_finish =
          kFragmentation * (rise + largest) + int64_t{runtime::pool::kSegmentBytes};
  }
}

runtime::MemoryUse Program::memory() const {
  runtime::MemoryUse use;
  std::vector<int64_t> change(steps_.size() + 1);
  for (const Allocation& allocation : allocations_) {
    const auto bytes = static_cast<int64_t>(allocation.bytes);
    const bool is_output = allocation.last_step == std::ssize(steps_);
    if (allocation.kind == Allocation::Input) use.inputs += bytes;
    if (is_output) use.outputs += bytes;
    if (is_output && allocation.kind == Allocation::Input) use.aliased += bytes;
    if (!is_output && allocation.kind == Allocation::Dynamic) {
      change[allocation.first_step] += bytes;
      change[allocation.last_step + 1] -= bytes;
    }
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  use.temporaries = static_cast<int64_t>(arena_bytes_) + std::ranges::max(change);
  return use;
}

BufferRef Program::allocate(Run& run) const {
  BufferRef arena = runtime::allocate(arena_bytes_);
  run.finite_as.resize(allocations_.size(), ir::DType::Token);
  for (AllocationId id = 0; id < std::ssize(allocations_); ++id) {
    const Allocation& allocation = allocations_[id];
    if (allocation.kind == Allocation::Arena) run.addresses[id] = arena->data() + allocation.offset;
    if (allocation.kind == Allocation::Output) run.adopt(id, runtime::allocate(allocation.bytes));
    if (allocation.kind == Allocation::Input) {
      BufferRef& input = run.given.inputs[allocation.input];
      if (allocation.is_written_input()) {
        run.finite_as[id] = input->finite_as;
        runtime::make_exclusive(input);
        if (allocation.is_updated_early) run.buffers[id] = input;
      }
      if (!input->is_on_host() && !allocation.is_only_weights)
        run.replace_input(allocation.input, input->download());
      run.addresses[id] = input->data();
    }
  }
  return arena;
}

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  const BusyThread busy;
  Run run{arguments, arguments.words, std::vector<std::byte*>(allocations_.size()),
          std::vector<BufferRef>(allocations_.size())};
  const BufferRef arena = allocate(run);
  std::vector<BufferRef> outputs;
  outputs.reserve(outputs_.size());
  const auto input_of = [&](AllocationId id) -> BufferRef& {
    return arguments.inputs[allocations_[id].input];
  };

  DonationGuard donations;
  for (const Step& step : steps_) {
    for (AllocationId id : step.donated) {
      run.buffers[id] =
          donations.take(input_of(id), step.bytes_to_finish + threads_.count() * kBytesPerThread);
    }
    const auto act = [&] {
      for (const Action& action : step.actions) action(run);
    };
    if (arguments.monitor && !step.actions.empty()) {
      arguments.monitor(step.info, act);
    } else {
      act();
    }
    for (AllocationId id : step.released) run.buffers[id].reset();
  }
  donations.succeed();
  run.undo.clear();
  for (AllocationId id : run.finite_results) run.buffers[id]->finite_as = run.finite_as[id];
  if (run.has_freed_weights) runtime::pool::return_free_pages();

  for (AllocationId id : outputs_)
    outputs.push_back(run.buffers[id] ? run.buffers[id] : input_of(id));
  return outputs;
}

}  // namespace tarry::cpu
