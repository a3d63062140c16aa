// Convolutions of float32 and float64 in one to three dimensions, and their gradients.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "ir/graph.h"

namespace tarry::cpu {

// Whether `prepare_convolution` takes this Convolution or ConvolutionBackward. The library gets the
// rest.
bool has_own_convolution(const ir::Node& node, const std::vector<ArrayType>& operands);

// Whether a forward pass of float32 has a quicker routine for runs in which its weights can stay
// packed. `keeps_weights` asks for that one.
bool gains_by_keeping_weights(const ir::Node& node, const std::vector<ArrayType>& operands);

Routine prepare_convolution(const ir::Node& node, const std::vector<ArrayType>& operands,
                            const std::vector<ir::Type>& results, bool keeps_weights,
                            KernelCache& kernels, const Threads& threads);

}  // namespace tarry::cpu
