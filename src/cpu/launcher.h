// The actions of a loop nest: launching its kernel, and for a Write that is not in place, copying
// the rest of the array. Each can run whole, or as one loop of a wavefront.
#pragma once

#include <utility>
#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/fusion/specialisation.h"
#include "cpu/program.h"
#include "cpu/support/byte_ranges.h"
#include "cpu/support/parallel.h"
#include "cpu/wavefront.h"

namespace tarry::cpu {

class Launcher {
 public:
  // `addresses` has an entry for each of the launch's pointers.
  Launcher(const Threads& threads, const Kernel& kernel, Launch launch, Code code,
           std::vector<Address> addresses);

  // `code` is used in the runs in which the guards hold.
  void specialise(Code code, Specialisation::Guards guards);

  void operator()(Run& run) const;
  bool can_join_wavefront() const { return !footprints_.empty(); }
  RowLoop row_loop(Run& run) const;
  bool runs_on_blocks() const { return launch_.runs_on_blocks; }

 private:
  friend class LaunchedEpilogue;

  // Completes the arguments with this run's addresses and scalars. Returns the code that suits
  // them.
  KernelFunction fill(std::vector<int64_t>& arguments, const Run& run) const;

  const Threads* threads_;
  Code code_;
  Code specialised_;
  Specialisation::Guards guards_;
  Launch launch_;
  std::vector<Address> addresses_;
  Grid grid_;
  // Empty unless the arrays are large. Each `start` is the index of the argument that will hold it.
  std::vector<RowLoop::Footprint> footprints_;
  int aligned_size_ = 0;  // the element size of the store that a wavefront aligns, or 0
};

// A nest as the epilogue of one run of a product.
class LaunchedEpilogue final : public Epilogue {
 public:
  LaunchedEpilogue(const Launcher& launcher, const Run& run)
      : function_(launcher.fill(arguments_, run)) {}

  void run(int64_t row, int64_t rows, int64_t column, int64_t columns) const override;
  bool has_run() const { return has_run_; }

 private:
  std::vector<int64_t> arguments_;
  KernelFunction function_;
  mutable std::atomic<bool> has_run_ = false;
};

// A region of an array, whose offset may have a run-time part.
struct ShiftedRegion {
  ir::Strided region;
  int shift_word;

  ir::Strided in(const Run& run) const {
    return {region.shape, region.strides, region.offset + shift_in(run.words, shift_word)};
  }
};

// Copies the part of a Write's operand that it does not replace into its result.
struct CopyUnwritten {
  const Threads* threads;
  AllocationId from;
  AllocationId to;
  int64_t bytes;
  int element_bytes;
  ShiftedRegion replaced;

  void operator()(Run& run) const;
  RowLoop row_loop(Run& run) const;
  // None, if it is quicker to copy everything.
  ByteRanges skipped(const Run& run) const;
};

}  // namespace tarry::cpu
