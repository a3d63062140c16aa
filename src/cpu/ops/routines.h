// The engine's own routines. Each `has_own_` function says whether its routine takes a node with
// these operands. The library gets the rest.
#pragma once

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Matmul, and every QuantizedMatmul and GroupedMatmul.
bool has_own_matmul(const std::vector<ArrayType>& operands, const Target& target);
Routine prepare_matmul(const ir::Node& node, const std::vector<ArrayType>& operands,
                       const ir::Type& result, KernelCache& kernels, const Threads& threads);

// Convolutions in one to three dimensions, and their gradients.
bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, bool sizes_vary,
                            KernelCache& kernels, const Threads& threads);

// Scaled dot-product attention and its gradients, and every RaggedAttention.
bool has_own_attention(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, KernelCache& kernels,
                          const Threads& threads);

// Running sums along the rows of an array, or down its columns a row at a time. The library's go
// column by column, and so read a cache line for each element.
bool has_own_cumsum(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_cumsum(const ir::Node& node, const ArrayType& x, const Threads& threads);

// The first few of each row in order, or the whole of short rows.
bool has_own_sort(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_sort(const ir::Node& node, const ArrayType& x, const ir::Type& values,
                     const Threads& threads);

Routine prepare_mark_least(const std::vector<ArrayType>& operands, const Threads& threads);

// Every Scatter and ScatterInto. The routine updates its result in place, which must already hold
// operand 0.
Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands,
                        const Threads& threads);

}  // namespace tarry::cpu
