// Matrix products of float32 and float64, single or batched, with an optional bias.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether `prepare_matmul` takes these operands of a Matmul. The library gets the rest.
bool has_own_matmul(const std::vector<ArrayType>& operands);

// Whether the product runs as matrix-vector products (gemv.h). Only then may `b` be of 16-bit
// floats, with the other operands of float32.
bool uses_gemv(const ArrayType& a, const ArrayType& b, const Target& target);

// `shares_b` says that many products of the program have the same `b`.
Routine prepare_matmul(const std::vector<ArrayType>& operands, bool shares_b, KernelCache& kernels,
                       const Threads& threads);

}  // namespace tarry::cpu
