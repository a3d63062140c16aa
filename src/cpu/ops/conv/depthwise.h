// Contractions with few columns in each of many groups, as a depthwise convolution's are. Vectors
// run across the groups, which must be adjacent in every array, and padded to whole vectors. So the
// strides of groups are not read.
#pragma once

#include "cpu/ops/conv/implicit_gemm.h"

namespace tarry::cpu {

class DepthwiseKernels : public RoutineKernels {
 public:
  // As many as the taps of the commonest kernel, which are the rows of its gradient.
  static constexpr int64_t kRows = 9;

  // c[results[i]] = addend + the sum over k of x[rows[i] + x_steps[k]] * y[y_steps[k]]
  struct Call {
    const void* x;
    const void* y;
    void* c;
    const void* bias;  // the addend, or null for `c` itself
    const int64_t* rows;
    const int64_t* results;
    const int64_t* x_steps;
    const int64_t* y_steps;
    int64_t count;
    int64_t depth;
    int64_t groups;
  };

  void emit(RoutineEmitter& e);

  template <class T>
  void contract(const ImplicitGemm& shape, const T* x, const T* y, const T* bias, T* c,
                const Threads& threads) const;

 private:
  void (*tile_)(const Call*) = nullptr;
};

}  // namespace tarry::cpu
