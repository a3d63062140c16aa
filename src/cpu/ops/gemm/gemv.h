// Matrix-vector products (GEMV), for one vector or a few. They take as long as reading the matrix
// does, so it is read once, as it lies. It may be of 16-bit floats, which are widened in registers.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu {

class GemvKernels : public RoutineKernels {
 public:
  // Rows are contiguous, and each `_row` is the stride between them.
  struct GemvCall {
    const void* matrix;
    int64_t matrix_row;
    int64_t rows;
    int64_t columns;
    const void* x;
    int64_t x_row;
    void* y;
    int64_t y_row;
    int64_t count;  // of the vectors in `x` and `y`
  };

  void emit(RoutineEmitter& e);
  // With more vectors than this, tiles are quicker.
  static int64_t max_vectors(int64_t lanes) { return std::max<int64_t>(lanes / 2, 2); }

  // y[v, i] = x[v] . matrix[i]
  void (*dot_rows)(const GemvCall*) = nullptr;
  // y[v] += the sum over i of x[v, i] * matrix[i]
  void (*sum_rows)(const GemvCall*) = nullptr;
};

}  // namespace tarry::cpu
