// The generated softmax between attention's two matmuls. Its emitter's stored dtype is that of the
// weights.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class SoftmaxKernels : public RoutineKernels {
 public:
  // Rows are padded to whole vectors. Row i uses its first min(`visible` + i, `columns`) scores,
  // which is how causality is expressed. The rest of its first `cleared` weights are zero.
  struct Rows {
    void* scores;
    int64_t row;  // the stride between rows
    int64_t rows;
    int64_t columns;
    int64_t visible;
    double scale;
    const void* mask;  // added to the scaled scores; may be null
    int64_t mask_row;
    void* logsumexp;
    int64_t logsumexp_step;
    int64_t cleared;
    // For the forward pass only.
    void* weights;  // may be the scores
    int64_t weights_row;
    void* reciprocals;  // of each row's sum of weights, or 0 if that is 0
    // For the backward pass only.
    void* gradients;   // of the weights, laid out like the scores
    const void* dots;  // for each row, its output . that output's gradient
  };

  void emit(RoutineEmitter& e);

  // Writes `weights`, `reciprocals` and `logsumexp`. A row's largest weight is 1, which no rounding
  // harms, and its outputs are fewer to divide by the sum than its weights are.
  void (*forward)(const Rows*) = nullptr;
  // Multiplies each row of `scores`, which here are outputs, by its reciprocal.
  void (*normalise)(const Rows*) = nullptr;
  // Scores become weights, using `logsumexp`. The weights' gradients become the scores'.
  void (*backward)(const Rows*) = nullptr;
};

}  // namespace tarry::cpu
