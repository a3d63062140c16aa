// Which values cost less to compute again than to store and load.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace tarry::cpu {

enum class RecomputeCost : uint8_t {
  Costly,
  Cheap,  // a few instructions, on no more memory than the value itself would take
  Free,   // a few instructions on scalars alone, outside every loop
};

std::vector<RecomputeCost> recompute_costs(const ir::Graph& graph);

}  // namespace tarry::cpu
