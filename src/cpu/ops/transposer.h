// Copies between layouts, a square of vectors at a time.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu {

class Transposer : public RoutineKernels {
 public:
  // to[j, i] = from[i, j]
  struct Squares {
    const void* from;
    int64_t from_row;

    void* to;
    int64_t to_row;
    int64_t rows;
    int64_t columns;
  };

  void emit(RoutineEmitter& e);

  // `to` has rows.
  template <class T>
  void transpose(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) const;

 private:
  void (*whole_)(const Squares*) = nullptr;    // for extents in whole vectors
  void (*partial_)(const Squares*) = nullptr;  // for any
};

// A copy between two strided layouts of one shape, in the best way that they allow.
class Rearrangement {
 public:
  Rearrangement(const ir::Dims& shape, const ir::Dims& from, const ir::Dims& to);

  template <class T>
  void run(const Transposer& transposer, const T* from, T* to, size_t dim = 0) const;

 private:
  struct Dim {
    int64_t extent = 1;
    int64_t from = 1;
    int64_t to = 1;
  };

  std::vector<Dim> outer_;
  Dim written_;  // the innermost of the target
  Dim read_;     // that of the source, if it is another one and both are contiguous
};

}  // namespace tarry::cpu
