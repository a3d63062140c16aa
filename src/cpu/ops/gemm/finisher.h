// Turns a block of sums into results: applies the zero points and scales that the micro-kernels
// left out, adds the bias, and rounds.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu::gemm {

enum class Sums : uint8_t {
  Floats,
  Integers,      // of `a` and `b` as they are packed
  ScaledGroups,  // floats, of `a` less its zero point and `b` dequantised
};

// What is known of a row of integers in `a`, as it is packed.
struct RowTerms {
  float scale;
  int32_t zero;
  int32_t total;  // of its elements, each less `zero`
};

// The emitter's stored dtype is the result's, and the bias's.
class Finisher : public RoutineKernels {
 public:
  // Rows are contiguous, and strides are in elements.
  struct Call {
    const std::byte* sums = nullptr;
    int64_t sums_row = 0;
    std::byte* result = nullptr;
    int64_t result_row = 0;
    int64_t rows = 0;
    int64_t columns = 0;
    const std::byte* bias = nullptr;  // may be null
    int64_t bias_row = 0;
    // The rest is for an `a` of integers. The arrays are rows of one panel.
    const RowTerms* row_terms = nullptr;
    const std::byte* column_sums = nullptr;
    const std::byte* scales = nullptr;  // these two may be null
    const std::byte* zeros = nullptr;
    int64_t offset = 0;
  };

  explicit Finisher(Sums sums) : sums_(sums) {}
  void emit(RoutineEmitter& e);

  void (*run)(const Call*) = nullptr;

 private:
  Sums sums_;
};

}  // namespace tarry::cpu::gemm
