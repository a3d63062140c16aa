#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether `prepare_matmul` takes these operands of a Matmul. The library gets the rest.
bool has_own_matmul(const std::vector<ArrayType>& operands);

// Whether the product reads `b` once where it lies. It may then be of halves, and the rest floats.
bool uses_gemv(const ArrayType& a, const ArrayType& b, const Target& target);

// `shares_b` says that many products of the program have the same `b`.
Routine prepare_matmul(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& kernels,
                       const Threads& threads);

}  // namespace tarry::cpu
