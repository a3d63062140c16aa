// The Matmul and QuantizedMatmul nodes that gemm.h runs.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether it takes a Matmul of these operands.
bool has_gemm(const std::vector<ArrayType>& operands, const Target& target);

// Whether it should take a Matmul of float32 too, in the runs in which the weights can stay packed.
bool is_worth_keeping_packed(const std::vector<ArrayType>& operands);

Routine prepare_gemm(const ir::Node& node, const std::vector<ArrayType>& operands,
                     const ir::Type& result, KernelCache& kernels, const Threads& threads);

}  // namespace tarry::cpu
