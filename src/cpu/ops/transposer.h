// Copies between layouts. Transposing is done in registers, a square of lanes x lanes at a time.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu {

class Transposer : public RoutineKernels {
 public:
  static constexpr bool kServesPacking = true;

  // to[j, i] = from[i, j], where the rows of both are contiguous.
  struct TransposeCall {
    const void* from;
    int64_t from_row;
    void* to;
    int64_t to_row;
    int64_t rows;
    int64_t columns;
  };

  void emit(RoutineEmitter& e);

  // `rows` and `columns` are those of `from`. The rows of `to` must be contiguous.
  template <class T>
  void transpose(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) const;
  // For elements of 4 or 8 bytes, like those of the dtype that it was made for.
  void transpose(ByteMatrix<const std::byte> from, int64_t rows, int64_t columns,
                 ByteMatrix<std::byte> to) const;

 private:
  int element_bytes_ = 0;
  void (*whole_)(const TransposeCall*) = nullptr;    // for extents that are whole vectors
  void (*partial_)(const TransposeCall*) = nullptr;  // for any
};

// A copy between two strided layouts of one shape. Its innermost step is a memcpy or a transpose if
// the layouts allow that.
class StridedCopy {
 public:
  StridedCopy(const ir::Dims& shape, const ir::Dims& from, const ir::Dims& to);

  template <class T>
  void run(const Transposer& transposer, const T* from, T* to, size_t dim = 0) const;

 private:
  struct Dim {
    int64_t extent = 1;
    int64_t from = 1;  // strides
    int64_t to = 1;
  };

  std::vector<Dim> outer_;
  Dim written_;  // the target's innermost dimension
  Dim read_;     // the source's, if the two can be transposed; otherwise of extent 1
};

}  // namespace tarry::cpu
