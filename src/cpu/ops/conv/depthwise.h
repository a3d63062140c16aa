// Depthwise convolutions, and others with many groups of few channels. One group's columns would
// fill little of a vector, so here each lane is a group of its own.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/ops/conv/implicit_gemm.h"

namespace tarry::cpu {

class DepthwiseKernels : public RoutineKernels {
 public:
  // The rows of a tile. In a weight gradient the rows are taps, and most filters have nine.
  static constexpr int64_t kRows = 9;

  // One tile: a column of `rows` rows, for each of `groups` groups. With i a row and k a step,
  // c[c_rows[i]] = addend + the sum over k of x[x_rows[i] + x_steps[k]] * y[y_steps[k]].
  struct DepthwiseCall {
    const void* x;
    const void* y;
    void* c;
    const void* bias;  // the addend; if null, the addend is what `c` holds
    const int64_t* x_rows;
    const int64_t* c_rows;
    const int64_t* x_steps;
    const int64_t* y_steps;
    int64_t rows;
    int64_t k;
    int64_t groups;
  };

  void emit(RoutineEmitter& e);

  // `bias` has an element for each j of each group, or is null. The strides of groups are ignored.
  // In all three arrays the groups must be adjacent, and padded to whole vectors.
  template <class T>
  void run(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c,
           const Threads& threads) const;

 private:
  void (*tile_)(const DepthwiseCall*) = nullptr;
};

}  // namespace tarry::cpu
