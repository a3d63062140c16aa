#pragma once

#include <memory>
#include <vector>

#include "cpu/matmul_kernels.h"

namespace tarry::cpu {

// Whether `prepare_matmul` takes these operands of a Matmul. The library gets the rest.
bool has_own_matmul(const std::vector<ArrayType>& operands);

Routine prepare_matmul(const std::vector<ArrayType>& operands,
                       std::shared_ptr<const MatmulKernels> kernels, const Threads& threads);

}  // namespace tarry::cpu
