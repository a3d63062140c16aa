// Running sums down the columns of an array, a row at a time. The library's go column by column,
// and so read a cache line for each element.
#pragma once

#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

bool has_own_cumsum(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_cumsum(const ir::Node& node, const ArrayType& x, const Threads& threads);

}  // namespace tarry::cpu
