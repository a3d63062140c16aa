// The Matmul and QuantizedMatmul nodes, as GEMMs.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether `prepare_matmul` takes a Matmul of these operands. The library gets the rest.
bool has_own_matmul(const std::vector<ArrayType>& operands, const Target& target);

Routine prepare_matmul(const ir::Node& node, const std::vector<ArrayType>& operands,
                       const ir::Type& result, KernelCache& kernels, const Threads& threads);

}  // namespace tarry::cpu
