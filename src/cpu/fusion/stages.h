// Schedules a kernel's instructions within a row.
//
// Stage s is one pass over the columns. It feeds the reductions that depend on s earlier ones.
// Every per-column store is in the last stage, after every load of the same element.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/fusion/kernel.h"

namespace tarry::cpu {

struct Stage {
  std::vector<int> reductions;
  std::vector<Kernel::Store> stores;
  std::vector<bool> computes;  // by instruction
  std::vector<int> saves;      // to scratch, for a later stage
  std::vector<int> restores;   // from scratch
};

struct Stages {
  std::vector<uint64_t> axes;  // by instruction: a bit for each axis that it depends on
  std::vector<int> ready;      // by instruction: how many stages must have run before it
  std::vector<int> slot;       // by instruction: its place in scratch, or -1
  std::vector<Stage> stages;
  std::vector<Kernel::Store> row_stores;
};

Stages plan_stages(const Kernel& kernel);

}  // namespace tarry::cpu
