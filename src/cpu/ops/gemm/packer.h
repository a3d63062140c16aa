// Copies a part of a matrix, from any layout into one of the two that the micro-kernels read, and
// converts its elements on the way. Between int8 and uint8, that adds or subtracts 128.
#pragma once

#include "cpu/ops/gemm/panel_format.h"
#include "cpu/ops/gemm/source.h"
#include "cpu/ops/transposer.h"

namespace tarry::cpu::gemm {

// The generated loops, from the emitter's stored dtype to `to`. Offsets are in elements.
class ConversionKernels : public RoutineKernels {
 public:
  struct Call {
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

  explicit ConversionKernels(ir::DType to) : to(to) {}
  void emit(RoutineEmitter& e);

  const ir::DType to;
  void (*copy)(const Call*) = nullptr;
  // Each row of `to` is words, whose elements come from as many consecutive rows of `from`.
  void (*interleave)(const Call*) = nullptr;
};

class Packer {
 public:
  // Rows of words, as consecutive panels.
  struct Panels {
    std::byte* data;
    int64_t width;
    int64_t stride;  // from one panel to the next, in bytes
  };

  Packer() = default;
  Packer(std::shared_ptr<const ConversionKernels> kernels,
         std::shared_ptr<const Transposer> word_transposer)
      : kernels_(std::move(kernels)), transposer_(std::move(word_transposer)) {}

  // Makes each line contiguous. `to_row` is in bytes, and a multiple of a word. The last word of a
  // line may be overwritten with zeros where the depth does not fill it.
  void to_lines(const Source& source, const std::byte* data, Range lines, Range depth,
                std::byte* to, int64_t to_row) const;
  // The last word is filled up with zeros. Columns past the last line are left as they are.
  void to_panels(const Source& source, const std::byte* data, Range lines, Range depth,
                 Panels to) const;

  // `rows` and `columns` are those of `from`, in words. The strides are in bytes.
  void transpose_words(const std::byte* from, int64_t from_row, int64_t rows, int64_t columns,
                       std::byte* to, int64_t to_row) const;

 private:
  int64_t element_bytes() const { return size_of(kernels_->to); }
  int64_t words_of(int64_t depth) const { return ceil_div(depth * element_bytes(), kWordBytes); }

  void copy(const Source& source, const std::byte* data, Range lines, Range depth, std::byte* to,
            int64_t to_row) const;
  void gather(const Source& source, const std::byte* data, Range lines, Range depth, std::byte* to,
              int64_t to_row) const;
  void interleave(const Source& source, const std::byte* data, Range lines, Range depth,
                  Panels to) const;

  std::shared_ptr<const ConversionKernels> kernels_;
  std::shared_ptr<const Transposer> transposer_;
};

}  // namespace tarry::cpu::gemm
