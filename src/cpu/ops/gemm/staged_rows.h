// Rows of A, copied into the form that a method's kernels read.
#pragma once

#include "cpu/ops/gemm/macro_kernel.h"

namespace tarry::cpu::gemm {

class StagedRows {
 public:
  // Takes room for up to this many rows, and this much of K.
  StagedRows(const Method& method, const PanelFormat& format, int64_t rows, int64_t k,
             Workspace& workspace);

  // For integers in several groups, the caller puts each row's zero point here before `stage`.
  int32_t* zeros() const { return zeros_; }
  ABlock stage(const Operand& a, const std::byte* data, Range rows, Range k);
  // Floats may instead be written here, before a call of `complete`.
  ByteMatrix<std::byte> memory() const { return plain_; }
  ABlock complete(int64_t rows, bool is_only_row = false);
  // Stages one row of ones, with zeros for the padding.
  ABlock stage_ones(int64_t unpadded_k);
  // The sum of a row's integers, if that is needed to take a zero point off B; otherwise 0.
  int32_t total(int64_t row) const { return group_sums_ ? group_sums_[row] : 0; }

 private:
  int64_t groups() const { return format_.groups > 1 ? k_ / format_.group_k : 1; }

  const Method& method_;
  const KernelDescriptor& kernel_;
  const PanelFormat& format_;
  ByteMatrix<std::byte> final_;  // what the kernels read
  ByteMatrix<std::byte> plain_;  // where rows go first, if they are then widened or interleaved
  int32_t* group_sums_ = nullptr;
  int32_t* zeros_ = nullptr;
  int64_t group_size_ = 0;  // without its padding
  int64_t k_;
};

}  // namespace tarry::cpu::gemm
