#pragma once

#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

// Updates its result in place, which already holds operand 0.
Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands,
                        const Threads& threads);

}  // namespace tarry::cpu
