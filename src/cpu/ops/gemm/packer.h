// Copies a part of a matrix, from any layout into one of the two that the micro-kernels read, and
// converts its elements on the way. Between int8 and uint8, that adds or subtracts 128.
#pragma once

#include "cpu/codegen/routine_cache.h"
#include "cpu/ops/gemm/operand.h"
#include "cpu/ops/transposer.h"

namespace tarry::cpu::gemm {

// The generated loops, from the emitter's stored dtype to `to`. Offsets are in elements.
class ConversionKernels : public RoutineKernels {
 public:
  static constexpr bool kServesPacking = true;

  struct Options {
    ir::DType to;
    uint8_t kr;
  };
  struct ConversionCall {
    const std::byte* from;
    const int64_t* rows;  // where each row starts in `from`
    int64_t count;        // of the rows of `to`
    int64_t length;
    std::byte* to;
    int64_t to_row;  // in bytes
    // For `copy`: a row is `stretch_count` stretches of `length`, which start at these offsets.
    const int64_t* stretches;
    int64_t stretch_count;
  };

  explicit ConversionKernels(Options options) : options(options) {}
  void emit(RoutineEmitter& e);

  const Options options;
  void (*copy)(const ConversionCall*) = nullptr;
  // Each row of `to` is lanes, whose elements come from `kr` consecutive rows of `from`.
  void (*interleave)(const ConversionCall*) = nullptr;
};

// Its sources are A or B, so their columns are K.
class Packer {
 public:
  // Rows of lanes, as consecutive panels. Each row of the source becomes a column of a panel.
  struct Panels {
    std::byte* data;
    int64_t width;
    int64_t stride;  // from one panel to the next, in bytes
  };

  Packer() = default;
  // A lane is `kr` elements of `to`. By default it is 32 bits, or one element if that is more.
  Packer(ir::DType from, ir::DType to, RoutineCache& cache, int64_t kr = 0);

  // Makes each row contiguous. `to_row` is in bytes, and a multiple of a lane. The last lane of a
  // row may be overwritten with zeros where `k` does not fill it.
  void to_rows(const Operand& source, const std::byte* data, Range rows, Range k, std::byte* to,
               int64_t to_row) const;
  // The last lane is filled up with zeros. A panel's spare columns are left as they are.
  void to_panels(const Operand& source, const std::byte* data, Range rows, Range k,
                 Panels to) const;

  const Transposer& lane_transposer() const { return *transposer_; }

 private:
  int64_t lanes_of(int64_t k) const { return ceil_div(k, kernels_->options.kr); }
  // Whether the source is a plain matrix of lanes, which can be transposed where it lies.
  bool is_lanes(const Operand& source) const {
    return source.dtype == kernels_->options.to && source.is_regular();
  }

  void copy(const Operand& source, const std::byte* data, Range rows, Range k, std::byte* to,
            int64_t to_row) const;
  void gather(const Operand& source, const std::byte* data, Range rows, Range k, std::byte* to,
              int64_t to_row) const;
  void interleave(const Operand& source, const std::byte* data, Range rows, Range k,
                  Panels to) const;

  int64_t element_bytes_ = 0;
  int64_t lane_bytes_ = 0;
  std::shared_ptr<const ConversionKernels> kernels_;
  std::shared_ptr<const Transposer> transposer_;
};

}  // namespace tarry::cpu::gemm
