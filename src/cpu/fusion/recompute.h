// Which values cost less to compute again than to store and load.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace tarry::cpu {

enum class RecomputeCost : uint8_t {
  Costly,
  Cheap,  // a few instructions, which read little more memory than loading the value would
  Free,   // a few instructions on scalars alone, outside every loop
};

// By value.
std::vector<RecomputeCost> recompute_costs(const ir::Graph& graph);

}  // namespace tarry::cpu
