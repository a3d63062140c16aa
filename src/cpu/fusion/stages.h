// Schedules a kernel's instructions within a row: see space.h.
//
// Stage s is one pass over the columns. It computes the reductions that depend on a chain of s
// earlier reductions. All per-column stores are in the last stage, so that a kernel that works in
// place overwrites no element that a later stage would load.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/fusion/kernel.h"

namespace tarry::cpu {

struct Stage {
  std::vector<int> reductions;  // these lists hold instructions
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
