// What attention does to a block of scores between its products, in place.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class SoftmaxKernels : public RoutineKernels {
 public:
  // Rows are padded to whole vectors. Row i sees min(`visible` + i, `columns`) scores, and the rest
  // of its `columns` become zero.
  struct Rows {
    void* scores;
    int64_t row;
    int64_t rows;
    int64_t columns;
    int64_t visible;
    double scale;
    const void* mask;  // added to the scaled scores; may be null
    int64_t mask_row;
    void* logsumexp;
    int64_t logsumexp_step;
    void* gradients;   // of the weights, laid out like the scores
    const void* dots;  // of each row's output with its gradient
  };

  void emit(RoutineEmitter& e);

  // Scores become weights, and `logsumexp` is written.
  void (*forward)(const Rows*) = nullptr;
  // Scores become weights by way of `logsumexp`, and `gradients` become those of the scores.
  void (*backward)(const Rows*) = nullptr;
};

}  // namespace tarry::cpu
