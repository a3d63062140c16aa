// Products at every precision from float32 down to four bits, for matrices and convolutions alike.
//   source.h, problem.h   describe the operands;
//   plan.h                chooses the kernels for their types, when the program is compiled;
//   packed_matrix.h       packs `b` into panels, with the loops of packer.h;
//   blocks.h              stages rows of `a`, and takes them across panels with micro_kernels.h;
//   blocking.h            chooses the sizes of those blocks;
//   output.h              turns their sums into results, with finisher.h.
#pragma once

#include "cpu/ops/gemm/plan.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

// Of the frame it takes the weights, the epilogue and the siblings, which may each be null. With an
// epilogue, the result must be dense and row-major. `plan` and `problem` must outlast the siblings.
void multiply(const Plan& plan, const Problem& problem, const Addresses& addresses,
              const Routine::Frame& frame, const Threads& threads);

// An upper estimate of what it allocates.
int64_t scratch_bytes(const Plan& plan, int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                      int64_t groups, int64_t team);

}  // namespace tarry::cpu::gemm
