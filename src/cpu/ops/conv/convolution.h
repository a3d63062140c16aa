// Convolutions in one to three dimensions, and their gradients.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "ir/graph.h"

namespace tarry::cpu {

// Whether `prepare_convolution` takes this Convolution or ConvolutionBackward. The library gets the
// rest.
bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands);

Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, bool sizes_vary,
                            KernelCache& kernels, const Threads& threads);

}  // namespace tarry::cpu
