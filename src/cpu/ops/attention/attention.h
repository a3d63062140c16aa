// Scaled dot-product attention, and its gradients.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"

namespace tarry::cpu {

// Whether `prepare_attention` takes this Attention or AttentionBackward. The library gets the rest.
bool has_own_attention(const ir::Node& node, const std::vector<ArrayType>& operands);

Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, KernelCache& kernels,
                          const Threads& threads);

}  // namespace tarry::cpu
