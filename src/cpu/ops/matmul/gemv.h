// Products of a few vectors with a matrix, which take as long as reading the matrix. It is read in
// a few long runs, which hardware prefetches best. Its elements may be halves, widened in
// registers.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu {

class GemvKernels : public RoutineKernels {
 public:
  struct Call {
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
  void (*dots)(const Call*) = nullptr;
  // y[v] += the sum of x[v, i] * matrix[i]
  void (*combine)(const Call*) = nullptr;
};

}  // namespace tarry::cpu
