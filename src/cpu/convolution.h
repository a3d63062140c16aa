#pragma once

#include <memory>

#include "cpu/matmul_kernels.h"
#include "ir/graph.h"

namespace tarry::cpu {

// Whether `prepare_convolution` takes this Convolution or ConvolutionBackward.
bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands);

// The kernels are the indexed ones.
Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results,
                            std::shared_ptr<const MatmulKernels> kernels, const Threads& threads);

}  // namespace tarry::cpu
