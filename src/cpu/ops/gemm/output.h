// Finishes blocks of accumulators into a GEMM's result, and runs the epilogue on them.
#pragma once

#include "cpu/ops/gemm/macro_kernel.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

// What it costs to finish each result of `problem`, in vector instructions, beyond a plain store.
double output_cost(const Problem& problem, int64_t lanes);

class Output {
 public:
  // If `is_transposed`, then `problem` is the transpose of the one that the epilogue belongs to.
  Output(const Plan& plan, const Problem& problem, const Addresses& addresses,
         const Epilogue* epilogue, bool is_transposed);

  // The result itself, if it can hold the accumulators. Otherwise it has no data.
  ByteMatrix<std::byte> in_place(int64_t index) const;
  bool has_work_in_place() const { return addresses_.bias != nullptr || epilogue_ != nullptr; }
  // For integers, `terms` are those of the rows, and `b` is the panels of the columns.
  void store(ByteMatrix<std::byte> c, int64_t index, Range rows, Range columns,
             const RowTerms* terms = nullptr, const BBlock& b = {}) const;

 private:
  void finish(const Operand& result, Strides bias, Finisher::FinishCall call, int64_t index,
              Range rows, Range columns, const BBlock& b) const;
  void finish_integers(Finisher::FinishCall call, const BBlock& b) const;
  void scatter(Finisher::FinishCall call, int64_t index, Range rows, Range columns) const;

  const Plan& plan_;
  const Problem& p_;
  const Addresses& addresses_;
  const Epilogue* epilogue_;
  bool is_transposed_;
  int64_t size_;  // of an element of the result
};

}  // namespace tarry::cpu::gemm
