// The generated softmax between attention's two products. It works in place on a block of scores.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class SoftmaxKernels : public RoutineKernels {
 public:
  // Rows are padded to whole vectors. Row i uses its first min(`visible` + i, `columns`) scores,
  // which is how causality is expressed. The rest of its `columns` become zero.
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
    // For the backward pass only.
    void* gradients;   // of the weights, laid out like the scores
    const void* dots;  // for each row, its output . that output's gradient
  };

  void emit(RoutineEmitter& e);

  // Scores become weights, and `logsumexp` is written.
  void (*forward)(const Rows*) = nullptr;
  // Scores become weights, using `logsumexp`. The weights' gradients become the scores'.
  void (*backward)(const Rows*) = nullptr;
};

}  // namespace tarry::cpu
