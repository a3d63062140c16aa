// A batch of GEMMs that divide one dimension among them, as a mixture's experts divide the tokens.
#pragma once

#include "cpu/ops/gemm/gemm.h"

namespace tarry::cpu::gemm {

enum class Divided : uint8_t {
  Rows,  // of A and of the result. Each group has its own B, and an empty group's is not read.
  K,     // each group has its own result
};

// `whole` has a batch of one GEMM for each group, with all of the divided dimension. `ends` is a
// column that says where each group ends, and is clamped. Rows that are in no group get zeros.
void run_groups(const Gemm& whole, Divided divided, Matrix<const int32_t> ends,
                const Addresses& addresses, Weights& weights, const Threads& threads);

}  // namespace tarry::cpu::gemm
