#include "cpu/ops/gemm/staged_rows.h"

#include <cstring>

namespace tarry::cpu::gemm {
namespace {

constexpr uint32_t kEvenBytes = 0x00ff00ff;

// `count` is a multiple of 8. Four 16-bit sums run side by side in one register.
int32_t sum_of_bytes(const std::byte* bytes, int64_t count) {
  constexpr uint64_t kEven = 0x00ff00ff00ff00ff;
  constexpr uint64_t kAddsAllFour = 0x0001000100010001;
  constexpr int64_t kBeforeOverflow = 256;
  uint32_t total = 0;
  for (int64_t start = 0; start < count; start += kBeforeOverflow) {
    uint64_t sums = 0;
    for (int64_t i = start; i < std::min(start + kBeforeOverflow, count); i += sizeof(sums)) {
      uint64_t eight = 0;
      std::memcpy(&eight, bytes + i, sizeof(eight));
      sums += (eight & kEven) + (eight >> 8 & kEven);
    }
    total += sums * kAddsAllFour >> 48;
  }
  return static_cast<int32_t>(total);
}

void widen_to_shorts(const uint32_t* __restrict from, int64_t lanes, uint32_t* __restrict to) {
#pragma omp simd
  for (int64_t i = 0; i < lanes; ++i) {
    to[2 * i] = from[i] & kEvenBytes;
    to[2 * i + 1] = from[i] >> 8 & kEvenBytes;
  }
}

}  // namespace

StagedRows::StagedRows(const Method& method, const PanelFormat& format, int64_t rows, int64_t k,
                       Workspace& workspace)
    : method_(method), kernel_(method.kernel()), format_(format), k_(k) {
  const bool scales_groups = method.kernels->options.scales_groups;
  const int64_t stride = conflict_free_stride<std::byte>(k * size_of(kernel_.a));
  rows = round_up(rows, kernel_.mr);
  narrow_ = wide_ = {workspace.take<std::byte>(rows * stride), stride};
  if (kernel_.a == ir::DType::I16) narrow_.data = workspace.take<std::byte>(rows * stride);
  if (format.a_is_integers && (scales_groups || format.has_zeros || format.offset != 0))
    group_sums_ = workspace.take<int32_t>(rows * groups());
  if (scales_groups) zeros_ = workspace.take<int32_t>(rows);
}

ABlock StagedRows::stage(const Operand& a, const std::byte* data, Range rows, Range k) {
  k_ = k.count;
  const int64_t size = format_.a_is_integers ? 1 : size_of(kernel_.a);
  // Copies the range `from` of K to column `at`, and pads it to `padded`.
  const auto copy = [&](Range from, int64_t at, int64_t padded) {
    method_.stager.to_rows(a, data, rows, from, narrow_.data + at * size, narrow_.row);
    for (int64_t i = 0; i < rows.count && padded > from.count; ++i)
      std::memset(narrow_.from(i, (at + from.count) * size).data, 0, (padded - from.count) * size);
  };
  const int64_t group = group_size_ = a.columns.size / format_.groups;
  if (format_.groups == 1 || group == format_.group_k) {
    copy({k.first, std::min(k.count, a.columns.size - k.first)}, 0, k.count);
  } else {
    for (int64_t at = 0; at < k.count; at += format_.group_k)
      copy({(k.first + at) / format_.group_k * group, group}, at, format_.group_k);
  }
  return complete(rows.count, a.rows.size == 1);
}

ABlock StagedRows::stage_ones(int64_t unpadded_k) {
  std::memset(narrow_.data, 0, k_);
  std::memset(narrow_.data, 1, unpadded_k);
  return complete(1, true);
}

ABlock StagedRows::complete(int64_t rows, bool is_only_row) {
  const int64_t count = groups();
  const int64_t length = k_ / count;
  const auto factor =
      static_cast<int32_t>(zeros_ != nullptr && !format_.has_zeros ? -format_.offset : 1);
  for (int64_t i = 0; i < rows && group_sums_ != nullptr; ++i) {
    const auto zeros = static_cast<int32_t>(zeros_ != nullptr ? zeros_[i] * group_size_ : 0);
    for (int64_t g = 0; g < count; ++g) {
      group_sums_[i * count + g] =
          factor == 0 ? 0
                      : factor * (sum_of_bytes(narrow_.from(i, g * length).data, length) - zeros);
    }
  }
  for (int64_t i = 0; i < rows && narrow_.data != wide_.data; ++i) {
    widen_to_shorts(reinterpret_cast<const uint32_t*>(narrow_.from(i).data),
                    k_ / int64_t{sizeof(uint32_t)},
                    reinterpret_cast<uint32_t*>(wide_.from(i).data));
  }
  // The spare rows of the last tile must add nothing to C. Subnormals there would also slow it.
  if (is_float(kernel_.a) && !kernel_.takes_any_shape()) {
    const int64_t last = (rows - 1) % kernel_.mr + 1;
    std::memset(wide_.from(rows).data, 0,
                (method_.kernels->rows_run(last, is_only_row) - last) * wide_.row);
  }
  return {.data = wide_.data,
          .row = wide_.row,
          .step = size_of(kernel_.a),
          .is_only_row = is_only_row,
          .group_sums = group_sums_,
          .zeros = zeros_,
          .padding = format_.group_k - group_size_};
}

}  // namespace tarry::cpu::gemm
