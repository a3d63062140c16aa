// The one driver of matrix products, at every precision from float64 down to four bits, for
// matrices and convolutions alike. Attention and Winograd's method use its parts on blocks.
//   operand.h, problem.h   describe the matrices;
//   kernel_table.h         lists the micro-kernels, and plan.h chooses among them;
//   blocking.h             chooses how to read the operands, and the sizes of the blocks;
//   packed_matrix.h        packs B into panels, and staged_rows.h copies rows of A;
//   macro_kernel.h         multiplies two blocks;
//   output.h               turns the accumulators into results.
#pragma once

#include "cpu/ops/gemm/plan.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

// Of the frame it takes the weights, the epilogue and the joint work, which may each be null. With
// an epilogue, the result must be dense and row-major. `plan` and `problem` must outlast the joint
// work.
void multiply(const Plan& plan, const Problem& problem, const Addresses& addresses,
              const Routine::Frame& frame, const Threads& threads);

// In vector instructions.
int64_t work_of(const Plan& plan, const Problem& p);

// An upper estimate of what `multiply` allocates.
int64_t scratch_bytes(const Plan& plan, const Problem& problem, int64_t team);

}  // namespace tarry::cpu::gemm
