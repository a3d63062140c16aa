// The engine's own routines. Each `has_own_` function says whether its routine takes a node with
// these operands. The library gets the rest.
#pragma once

#include "cpu/codegen/routine_cache.h"

namespace tarry::cpu {

// Matmul, and every QuantizedMatmul and GroupedMatmul.
bool has_own_matmul(const std::vector<ArrayType>& operands);
Routine prepare_matmul(const ir::Node& node, const std::vector<ArrayType>& operands,
                       const ir::Type& result, RoutineCache& kernels, const Threads& threads);

// Convolutions in one to three dimensions, and their gradients.
bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands);
// With those whose groups are so thin that the library is quicker.
bool can_convolve(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, bool sizes_vary,
                            RoutineCache& kernels, const Threads& threads);

// Scaled dot-product attention and its gradients, and every RaggedAttention.
bool has_own_attention(const ir::Node& node, const std::vector<ArrayType>& operands);
Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, RoutineCache& kernels,
                          const Threads& threads);

// Running sums along the rows of an array, or down its columns a row at a time. The library's go
// column by column, and so read a cache line for each element.
bool has_own_cumsum(const ir::Node& node, const std::vector<ArrayType>& operands);
// Down so few columns that the library is quicker.
bool is_narrow_cumsum(const ir::Node& node, const ArrayType& x);
Routine prepare_cumsum(const ir::Node& node, const ArrayType& x, const Threads& threads);

// The first few of each row in order, or the whole of it.
bool has_own_sort(const ir::Node& node, const std::vector<ArrayType>& operands);
// Of whole rows so long that the library is quicker.
bool is_long_sort(const ir::Node& node, const ArrayType& x);
Routine prepare_sort(const ir::Node& node, const ArrayType& x, const ir::Type& values,
                     const Threads& threads);

Routine prepare_mark_least(const std::vector<ArrayType>& operands, const Threads& threads);

// Every Scatter and ScatterInto. The routine updates its result in place, which must already hold
// operand 0.
Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands,
                        const Threads& threads);

}  // namespace tarry::cpu
