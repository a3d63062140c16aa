// The state of one run of a program, and the addresses that it resolves.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cpu/fusion/kernel.h"
#include "cpu/fusion/memory_plan.h"
#include "cpu/support/byte_ranges.h"
#include "cpu/support/joint_work.h"
#include "cpu/support/kernel_abi.h"
#include "cpu/support/undo_log.h"
#include "ir/text.h"
#include "runtime/backend.h"

namespace tarry::cpu {

// The machine code of a program, which its steps name by number.
struct Linked {
  std::vector<Code> kernels;
  std::vector<Routine> routines;
};

struct Run {
  const Linked& code;
  const Threads& threads;
  std::span<const Allocation> allocations;
  const runtime::Arguments& given;
  std::span<const runtime::RuntimeScalar> runtime_scalars;
  std::vector<std::byte*> addresses;        // by allocation
  std::vector<runtime::BufferRef> buffers;  // by allocation; null unless the run owns it
  // Packed copies, for this run alone, of matrices that many of its matmuls share.
  std::map<ir::ValueId, runtime::PackedWeights> packed;

  UndoLog undo;  // after `buffers`, which must outlast it
  JointWork joint_work;
  bool has_freed_weights = false;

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
  int64_t bytes = 0;      // the fixed part of the offset
  int shift_scalar = -1;  // the runtime scalar that holds its run-time part, in elements, or -1
  int element_bytes = 0;

  std::byte* in(const Run& run) const {
    return run.addresses[allocation] + bytes +
           shift_in(run.runtime_scalars, shift_scalar) * element_bytes;
  }
};

// A region of an array, whose offset may have a run-time part.
struct ShiftedRegion {
  ir::Strided region;
  int shift_scalar;
  int element_bytes;

  ByteRanges in(const Run& run) const {
    return {
        {region.shape, region.strides, region.offset + shift_in(run.runtime_scalars, shift_scalar)},
        element_bytes};
  }
};

}  // namespace tarry::cpu
