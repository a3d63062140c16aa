// The two actions of a loop nest, each of which can run whole or as a sweep of a wave.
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
  // `addresses` go with the launch's pointers.
  Launcher(const Threads& threads, const Kernel& kernel, Launch launch, Code code,
           std::vector<Address> addresses);

  void specialise(Code code, Specialisation::Guards guards);

  void operator()(Run& run) const;
  bool can_join_wavefront() const { return !footprints_.empty(); }
  RowLoop row_loop(Run& run) const;

 private:
  // Gives the function to call with them.
  KernelFunction fill(std::vector<int64_t>& arguments, const Run& run) const;

  const Threads* threads_;
  Code code_;
  Code specialised_;
  Specialisation::Guards guards_;
  Launch launch_;
  std::vector<Address> addresses_;
  Grid grid_;
  std::vector<RowLoop::Footprint>
      footprints_;  // each starts at the number of its pointer's argument
  int aligned_size_ = 0;
};

// A region of an array, whose offset may have a run-time part.
struct ShiftedRegion {
  ir::Strided region;
  int shift_word;

  ir::Strided in(const Run& run) const {
    return {region.shape, region.strides, region.offset + shift_in(run.words, shift_word)};
  }
};

// Copies what a Write leaves as it was, to the block of its result.
struct CopyUnwritten {
  const Threads* threads;
  AllocationId from;
  AllocationId to;
  int64_t bytes;
  int element_bytes;
  ShiftedRegion replaced;

  void operator()(Run& run) const;
  RowLoop row_loop(Run& run) const;
  ByteRanges skipped(const Run& run) const;
};

}  // namespace tarry::cpu
