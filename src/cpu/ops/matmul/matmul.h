// Matrix products of float32 and float64, single or batched, with an optional bias.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether `prepare_matmul` takes these operands of a Matmul. The library gets the rest.
bool has_own_matmul(const std::vector<ArrayType>& operands);

// `shares_b` says that many products of the program have the same `b`.
Routine prepare_matmul(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& kernels,
                       const Threads& threads);

}  // namespace tarry::cpu
