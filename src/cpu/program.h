// A compiled graph: a list of steps, each a few actions on the allocations of its memory plan.
//
// A program never changes once it is built, and all the state of a run is in its Run. So several
// threads may run one program at once, on inputs that they share.
#pragma once

#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "cpu/fusion/kernel.h"
#include "cpu/fusion/memory_plan.h"
#include "cpu/support/joint_work.h"
#include "cpu/support/undo_log.h"
#include "runtime/backend.h"
#include "runtime/packed_weights.h"

namespace tarry::cpu {

// The state of one run.
struct Run {
  const runtime::Arguments& given;
  std::span<const runtime::Word> words;
  std::vector<std::byte*> addresses;        // by allocation
  std::vector<runtime::BufferRef> buffers;  // by allocation; null unless the run owns it
  // Packed copies, for this run alone, of matrices that many of its products share.
  std::map<ir::ValueId, runtime::PackedWeights> packed;

  UndoLog undo;  // after `buffers`, which must outlast it
  JointWork siblings;
  bool has_freed_weights = false;
  // See static_caches.h. The first goes by allocation, and starts as its donated input's.
  std::vector<ir::DType> finite_as;
  std::vector<AllocationId> finite_results;

  // Reused from action to action, to save allocating them.
  std::vector<int64_t> arguments;
  std::vector<std::byte*> pointers;
  std::vector<runtime::BufferRef> results;

  void adopt(AllocationId allocation, runtime::BufferRef buffer) {
    addresses[allocation] = buffer->data();
    buffers[allocation] = std::move(buffer);
  }
  // Swaps an input for a buffer with the same contents, for this run and later ones.
  void replace_input(int input, runtime::BufferRef buffer) {
    const runtime::BufferRef old = std::exchange(given.inputs[input], std::move(buffer));
    if (given.replaced) given.replaced(input);
    has_freed_weights |= old.use_count() == 1 && old->is_on_host();
  }
};

// A place in memory, which becomes a pointer when the program runs.
struct Address {
  AllocationId allocation;
  int64_t bytes = 0;    // the fixed part of the offset
  int shift_word = -1;  // the word that holds its run-time part, in elements, or -1
  int element_bytes = 0;

  std::byte* in(const Run& run) const {
    return run.addresses[allocation] + bytes + shift_in(run.words, shift_word) * element_bytes;
  }
};

using Action = std::function<void(Run&)>;

class Program final : public runtime::Executable {
 public:
  struct Step {
    runtime::StepInfo info;
    std::vector<Action> actions;
    std::vector<AllocationId> donated;  // inputs that this step is the first to overwrite
    int64_t scratch_bytes = 0;          // of its routine

    // The constructor works these out.
    std::vector<AllocationId> released;  // dynamic allocations that it is the last to read
    int64_t bytes_to_finish = 0;         // the most that routines allocate from this step on
  };

  Program(const MemoryPlan& plan, const std::vector<ir::ValueId>& outputs, std::vector<Step> steps,
          const Threads& threads);

  std::vector<runtime::BufferRef> run(const runtime::Arguments& arguments) const override;
  runtime::MemoryUse memory() const override;

 private:
  void estimate_bytes_to_finish();
  // Allocates the outputs and finds every fixed address. Returns the arena.
  runtime::BufferRef allocate(Run& run) const;

  std::vector<Allocation> allocations_;
  size_t arena_bytes_;
  std::vector<Step> steps_;
  std::vector<AllocationId> outputs_;
  const Threads& threads_;
};

}  // namespace tarry::cpu
