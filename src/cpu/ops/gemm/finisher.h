// Turns a block of accumulators into results: applies the zero points and scales that the
// micro-kernels left out, adds the bias, and rounds.
#pragma once

#include "cpu/codegen/routine_emitter.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {

enum class Accumulators : uint8_t {
  Floats,
  Integers,      // of A and B as they are packed
  ScaledGroups,  // floats, of A less its zero point and B dequantised
};

// What is known of a row of integers in A, as it is packed.
struct RowTerms {
  float scale;
  int32_t zero;
  int32_t total;  // of its elements, each less `zero`
};

// The emitter's stored dtype is the result's, and the bias's.
class Finisher : public RoutineKernels {
 public:
  // Rows are contiguous, and strides are in bytes.
  struct FinishCall {
    ByteMatrix<const std::byte> c;
    ByteMatrix<std::byte> result;  // which may be `c` itself
    int64_t rows = 0;
    int64_t columns = 0;
    ByteMatrix<const std::byte> bias;  // may have no data
    int64_t bias_is_scalar = 0;        // in each row
    // The rest is for an A of integers. The arrays are rows of one panel.
    const RowTerms* row_terms = nullptr;
    const std::byte* column_sums = nullptr;
    const std::byte* scales = nullptr;  // the scales and the zeros may be null
    const std::byte* zeros = nullptr;
    int64_t offset = 0;
  };

  explicit Finisher(Accumulators kind) : kind_(kind) {}
  void emit(RoutineEmitter& e);

  void (*run)(const FinishCall*) = nullptr;

 private:
  Accumulators kind_;
};

}  // namespace tarry::cpu::gemm
