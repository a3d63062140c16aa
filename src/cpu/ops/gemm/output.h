// Finishes blocks of sums into a product's result, and runs the epilogue on them.
#pragma once

#include "cpu/ops/gemm/blocks.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

class Output {
 public:
  Output(const Plan& plan, const Problem& problem, const Addresses& addresses,
         const Epilogue* epilogue)
      : plan_(plan), p_(problem), addresses_(addresses), epilogue_(epilogue) {}

  // `call` has the sums, and for integers the terms of their rows. `b` is then their panels.
  void store(Finisher::Call call, int64_t product, Range rows, Range columns,
             const PanelBlock& b = {}) const;

 private:
  void finish_integers(Finisher::Call call, const PanelBlock& b) const;
  void store_apart(Finisher::Call call, std::byte* result, Range rows, Range columns) const;

  const Plan& plan_;
  const Problem& p_;
  const Addresses& addresses_;
  const Epilogue* epilogue_;
};

}  // namespace tarry::cpu::gemm
