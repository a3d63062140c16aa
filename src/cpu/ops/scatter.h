// Scatter and ScatterInto, behind index_put, index_add, scatter and the gradients of gathers.
#pragma once

#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

// The routine updates its result in place, which must already hold operand 0.
Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands,
                        const Threads& threads);

}  // namespace tarry::cpu
