// The actions of a loop nest: launching its kernel, and for a Write that is not in place, copying
// the rest of the array. Each can run whole, or as one loop of a wavefront.
#pragma once

#include <utility>
#include <vector>

#include "cpu/fusion/specialisation.h"
#include "cpu/steps/run.h"
#include "cpu/steps/wavefront.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {

struct Launcher {
  Launcher() = default;
  // `kernel` is the one with this number. `addresses` has an entry for each of the launch's
  // pointers.
  Launcher(const Threads& threads, int number, const Kernel& kernel, Launch given,
           std::vector<Address> addresses);

  void operator()(Run& run) const;
  bool can_join_wavefront() const { return !footprints.empty(); }
  RowLoop row_loop(Run& run) const;
  // Completes the arguments with this run's addresses and scalars. Returns the code that suits
  // them.
  KernelFunction fill(std::vector<int64_t>& arguments, const Run& run) const;

  // Those that it stores to, or else those that it loads from.
  std::vector<AllocationId> allocations(bool stored) const;

  int kernel = 0;
  int specialised = -1;  // a kernel for the runs in which the guards hold
  Specialisation::Guards guards;
  Launch launch;
  std::vector<Address> addresses;
  std::vector<bool> is_stored;  // by address
  Grid grid;
  // Empty unless the arrays are large. Each `start` is the index of the argument that will hold it.
  std::vector<RowLoop::Footprint> footprints;
  int aligned_size = 0;  // the element size of the store that a wavefront aligns, or 0
};

// A nest as the epilogue of one run of a matmul.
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

// Copies the part of a Write's operand that it does not replace into its result.
struct CopyUnwritten {
  AllocationId from;
  AllocationId to;
  int64_t bytes;
  ShiftedRegion replaced;

  void operator()(Run& run) const;
  RowLoop row_loop(Run& run) const;
  // None, if it is quicker to copy everything.
  ByteRanges skipped(const Run& run) const;
};

}  // namespace tarry::cpu
