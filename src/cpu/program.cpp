#include "cpu/program.h"

#include <algorithm>
#include <numeric>

#include "cpu/support/team.h"
#include "runtime/pool.h"

namespace tarry::cpu {
namespace {

using runtime::BufferRef;

// Freed ranges do not always fit the next request, so allocators may map more than is in use.
constexpr int64_t kFragmentation = 2;

}  // namespace

Program::Program(std::vector<Allocation> allocations, size_t arena_bytes,
                 std::vector<AllocationId> outputs, std::vector<ProgramStep> steps, Linked code,
                 const Threads& threads)
    : allocations_(std::move(allocations)),
      arena_bytes_(arena_bytes),
      steps_(std::move(steps)),
      needs_(steps_.size()),
      code_(std::move(code)),
      outputs_(std::move(outputs)),
      threads_(threads) {
  for (size_t s = 0; s < steps_.size(); ++s) {
    std::erase_if(steps_[s].actions,
                  [](const Action& x) { return std::holds_alternative<Undefined>(x); });
    for (const Action& action : steps_[s].actions) add_needs(action, needs_[s]);
  }
  for (AllocationId id = 0; id < std::ssize(allocations_); ++id) {
    const Allocation& allocation = allocations_[id];
    if (allocation.kind == Allocation::Dynamic && allocation.last_step < std::ssize(steps_))
      needs_[allocation.last_step].released.push_back(id);
  }
  estimate_bytes_to_finish();
  plan_teams();
}

void Program::add_needs(const Action& action, Needs& needs) const {
  for (const Action& part : action.parts()) add_needs(part, needs);
  if (const auto* const nest = std::get_if<Launcher>(&action)) needs.work += nest->grid.work;
  if (const auto* const call = std::get_if<HostCall>(&action)) {
    needs.scratch_bytes += call->scratch_bytes;
    needs.uses_library = true;
  }
  if (const auto* const call = std::get_if<RoutineCall>(&action)) {
    const Routine& routine = code_.routines[call->routine];
    needs.scratch_bytes += routine.scratch_bytes;
    needs.work += routine.work;
    needs.uses_library |= routine.uses_library;
  }
}

// The team stays started from one parallel step to the last before the library needs the threads.
void Program::plan_teams() {
  Needs* first = nullptr;
  for (size_t s = 0; s < steps_.size(); ++s) {
    if (needs_[s].uses_library) {
      first = nullptr;
    } else if (needs_[s].work >= 2 * kWorkPerTask) {
      if (first != nullptr) first->team_until = s + 1;
      if (first == nullptr) first = &needs_[s];
    }
  }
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
    Needs& step = needs_[s];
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
  for (size_t i = 0; i < run.given.outputs.size(); ++i) {
    if (run.given.outputs[i] && allocations_[outputs_[i]].kind == Allocation::Output)
      run.adopt(outputs_[i], run.given.outputs[i]);
  }
  for (AllocationId id = 0; id < std::ssize(allocations_); ++id) {
    const Allocation& allocation = allocations_[id];
    if (allocation.kind == Allocation::Arena) run.addresses[id] = arena->data() + allocation.offset;
    if (allocation.kind == Allocation::Output && !run.buffers[id])
      run.adopt(id, runtime::allocate(allocation.bytes));
    if (allocation.kind == Allocation::Input) {
      BufferRef& input = run.given.inputs[allocation.input];
      if (allocation.is_written_input()) {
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

void Program::run_step(size_t s, Run& run, DonationGuard& donations) const {
  const ProgramStep& step = steps_[s];
  for (AllocationId id : step.donated) {
    run.buffers[id] =
        donations.take(run.given.inputs[allocations_[id].input],
                       needs_[s].bytes_to_finish + threads_.count() * kBytesPerThread);
  }
  const auto act = [&] {
    for (const Action& action : step.actions) action.run(run);
  };
  run.given.monitor && !step.actions.empty() ? run.given.monitor(step.info, act) : act();
  for (AllocationId id : needs_[s].released) run.buffers[id].reset();
}

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  const BusyThread busy;
  Run run{code_,
          threads_,
          allocations_,
          arguments,
          arguments.runtime_scalars,
          std::vector<std::byte*>(allocations_.size()),
          std::vector<BufferRef>(allocations_.size())};
  const BufferRef arena = allocate(run);
  std::vector<BufferRef> outputs;
  outputs.reserve(outputs_.size());

  DonationGuard donations;
  for (size_t s = 0; s < steps_.size();) {
    const size_t end = needs_[s].team_until;
    const auto run_steps = [&] {
      while (s < end) run_step(s++, run, donations);
    };
    // A monitor may call Python, and a profile runs every member on this thread.
    const bool holds_team = end > 0 && !arguments.monitor && TeamProfile::active == nullptr;
    holds_team ? with_team(threads_, std::cref(run_steps)) : run_step(s++, run, donations);
  }
  donations.succeed();
  run.undo.clear();
  if (run.has_freed_weights) runtime::pool::return_free_pages();

  for (AllocationId id : outputs_)
    outputs.push_back(run.buffers[id] ? run.buffers[id] : arguments.inputs[allocations_[id].input]);
  return outputs;
}

}  // namespace tarry::cpu
