// The one driver of matrix products, at every precision from float64 down to four bits, for
// matrices and convolutions alike. Attention and Winograd's method use its parts on blocks.
//   operand.h, problem.h   describe the matrices;
//   kernel_table.h         lists the micro-kernels, which tiles/ emits and plan.h chooses among;
//   blocking.h             chooses how to read the operands, and the sizes of the blocks;
//   packed_matrix.h        packs B into panels, and staged_rows.h copies rows of A;
//   macro_kernel.h         multiplies two blocks;
//   output.h               turns the accumulators into results;
//   grouped.h              runs a batch whose GEMMs have sizes that only a run knows.
#pragma once

#include "cpu/ops/gemm/packed_matrix.h"

namespace tarry::cpu::gemm {

// A problem, with all that can be decided about it before a run.
class Gemm {
 public:
  Gemm(std::shared_ptr<const Plan> plan, Problem problem, bool may_keep_b = true);

  // Of the frame it takes the weights, the epilogue and the joint work, which may each be null.
  // With an epilogue, the result must be dense and row-major. This object must outlast the joint
  // work.
  void run(const Addresses& addresses, const Routine::Frame& frame, const Threads& threads) const;

  // The two halves of `run`. The first gives the packed B that `weights` keep, if there is one, and
  // otherwise loads them.
  PackedMatrix find_kept(const Addresses& addresses, Weights& weights,
                         const Threads& threads) const;
  void multiply(const Addresses& addresses, PackedMatrix kept, bool may_keep_b, bool uses_gemv,
                const Routine::Frame& frame, const Threads& threads) const;

  const std::shared_ptr<const Plan>& plan() const { return plan_; }
  const Problem& problem() const { return problem_; }
  bool may_keep(const Weights& weights) const {
    return weights.may_be_kept() && (is_worth_keeping_ || weights.must_be_packed());
  }
  int64_t work() const { return work_; }  // in vector instructions
  // An upper estimate of what `run` allocates.
  int64_t scratch_bytes(int64_t team) const;

 private:
  std::shared_ptr<const Plan> plan_;
  Problem problem_;
  // B @ A', which packs A and reads B where it lies. It is there only if it is quicker than packing
  // B.
  std::optional<Problem> transposed_;
  int64_t work_;
  bool is_worth_keeping_;            // a packed B
  runtime::PackedWeights::Key key_;  // of that. It is empty if none may be kept.
};

}  // namespace tarry::cpu::gemm
