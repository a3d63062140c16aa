#include "cpu/ops/gemm/staged_rows.h"

#include <cstring>

namespace tarry::cpu::gemm {
namespace {

constexpr uint32_t kEvenBytes = 0x00ff00ff;

// `count` is a multiple of 8. Four 16-bit sums run side by side in one register.
int32_t sum_of_bytes(const std::byte* bytes, int64_t count, bool are_signed) {
  const uint64_t signs = are_signed ? 0x8080808080808080 : 0;
  constexpr uint64_t kEven = 0x00ff00ff00ff00ff;
  constexpr uint64_t kAddsAllFour = 0x0001000100010001;
  constexpr int64_t kBeforeOverflow = 256;
  uint32_t total = 0;
  for (int64_t start = 0; start < count; start += kBeforeOverflow) {
    uint64_t sums = 0;
    for (int64_t i = start; i < std::min(start + kBeforeOverflow, count); i += sizeof(sums)) {
      uint64_t eight = 0;
      std::memcpy(&eight, bytes + i, sizeof(eight));
      eight ^= signs;
      sums += (eight & kEven) + (eight >> 8 & kEven);
    }
    total += sums * kAddsAllFour >> 48;
  }
  return static_cast<int32_t>(total + (are_signed ? INT8_MIN * count : 0));
}

void widen_to_shorts(const uint32_t* __restrict from, int64_t lanes, uint32_t* __restrict to) {
#pragma omp simd
  for (int64_t i = 0; i < lanes; ++i) {
    to[2 * i] = from[i] & kEvenBytes;
    to[2 * i + 1] = from[i] >> 8 & kEvenBytes;
  }
}

void interleave_pair(const uint64_t* __restrict first, const uint64_t* __restrict second,
                     int64_t lanes, uint64_t* __restrict to) {
#pragma omp simd
  for (int64_t i = 0; i < lanes; ++i) {
    to[2 * i] = first[i];
    to[2 * i + 1] = second[i];
  }
}

}  // namespace

StagedRows::StagedRows(const Method& method, const PanelFormat& format, int64_t rows, int64_t k,
                       Workspace& workspace)
    : method_(method), kernel_(method.kernel()), format_(format), k_(k) {
  const bool scales_groups = method.kernels->options.scales_groups;
  const int64_t stride = conflict_free_stride<std::byte>(k * size_of(kernel_.a));
  rows = round_up(rows, kernel_.mr);
  plain_ = final_ = {workspace.take<std::byte>(rows * stride), stride};
  if (kernel_.a != kernel_.staged() || kernel_.rows_at_once() > 1)
    plain_.data = workspace.take<std::byte>(rows * stride);
  if (format.a_is_integers && (scales_groups || format.has_zeros || format.offset != 0))
    group_sums_ = workspace.take<int32_t>(rows * groups());
  if (scales_groups) zeros_ = workspace.take<int32_t>(rows);
}

ABlock StagedRows::stage(const Operand& a, const std::byte* data, Range rows, Range k) {
  k_ = k.count;
  const int64_t size = size_of(kernel_.staged());
  // Copies the range `from` of K to column `at`, and pads it to `padded`.
  const auto copy = [&](Range from, int64_t at, int64_t padded) {
    method_.stager.to_rows(a, data, rows, from, plain_.data + at * size, plain_.row);
    for (int64_t i = 0; i < rows.count && padded > from.count; ++i)
      std::memset(plain_.from(i, (at + from.count) * size).data, 0, (padded - from.count) * size);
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
  std::memset(plain_.data, 0, k_);
  std::memset(plain_.data, 1, unpadded_k);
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
      const std::byte* const group = plain_.from(i, g * length).data;
      group_sums_[i * count + g] =
          factor == 0 ? 0
                      : factor * (sum_of_bytes(group, length, kernel_.a == ir::DType::I8) - zeros);
    }
  }
  for (int64_t i = 0; i < rows && kernel_.a == ir::DType::I16; ++i) {
    widen_to_shorts(reinterpret_cast<const uint32_t*>(plain_.from(i).data),
                    k_ / int64_t{sizeof(uint32_t)},
                    reinterpret_cast<uint32_t*>(final_.from(i).data));
  }
  // The spare rows of the last tile must add nothing to C. Subnormals there would also slow it.
  const int together = kernel_.rows_at_once();
  if ((is_float(kernel_.a) && !kernel_.takes_any_shape()) || together > 1) {
    const int64_t last = (rows - 1) % kernel_.mr + 1;
    const int64_t spare = round_up(method_.kernels->rows_run(last, is_only_row), together) - last;
    std::memset(plain_.from(rows).data, 0, spare * plain_.row);
    rows += spare;
  }
  for (int64_t i = 0; i < rows && together > 1; i += 2) {
    interleave_pair(reinterpret_cast<const uint64_t*>(plain_.from(i).data),
                    reinterpret_cast<const uint64_t*>(plain_.from(i + 1).data),
                    k_ * size_of(kernel_.a) / int64_t{sizeof(uint64_t)},
                    reinterpret_cast<uint64_t*>(final_.from(i).data));
  }
  return {.data = final_.data,
          .row = final_.row,
          .step = int64_t{together} * size_of(kernel_.a),
          .is_only_row = is_only_row,
          .group_sums = group_sums_,
          .zeros = zeros_,
          .padding = format_.group_k - group_size_};
}

}  // namespace tarry::cpu::gemm
