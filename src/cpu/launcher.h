// The two actions of a loop nest, each of which can run whole or as a sweep of a wave.
#pragma once

#include <utility>
#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/fusion/shortcut.h"
#include "cpu/program.h"
#include "cpu/support/parallel.h"
#include "cpu/support/runs.h"
#include "cpu/waves.h"

namespace tarry::cpu {

class Launcher {
 public:
  // `addresses` go with the launch's pointers.
  Launcher(const Threads& threads, const Kernel& kernel, Launch launch, Code code,
           std::vector<Address> addresses);

  void add_shortcut(Code code, Shortcut::Conditions conditions);

  void operator()(Run& run) const;
  bool can_sweep() const { return !touches_.empty(); }
  Sweep sweep(Run& run) const;

 private:
  // Gives the function to call with them.
  KernelFunction fill(std::vector<int64_t>& arguments, const Run& run) const;

  const Threads* threads_;
  Code code_;
  Code shortcut_;
  Shortcut::Conditions conditions_;
  Launch launch_;
  std::vector<Address> addresses_;
  Grid grid_;
  std::vector<Sweep::Touch> touches_;  // each starts at the number of its pointer's argument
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
struct KeepTheRest {
  const Threads* threads;
  BlockId from;
  BlockId to;
  int64_t bytes;
  int element_bytes;
  ShiftedRegion replaced;

  void operator()(Run& run) const;
  Sweep sweep(Run& run) const;
  Runs skipped(const Run& run) const;
};

}  // namespace tarry::cpu
