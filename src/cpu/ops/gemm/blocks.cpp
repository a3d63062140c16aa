#include "cpu/ops/gemm/blocks.h"

#include <cstring>

namespace tarry::cpu::gemm {
namespace {

// A tile's rows of `a` are taken this much at a time across the panels, so that they stay in L1.
constexpr int64_t kTileBytesOfA = 24 << 10;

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

void widen_to_shorts(const uint32_t* __restrict from, int64_t words, uint32_t* __restrict to) {
#pragma omp simd
  for (int64_t i = 0; i < words; ++i) {
    to[2 * i] = from[i] & kEvenBytes;
    to[2 * i + 1] = from[i] >> 8 & kEvenBytes;
  }
}

}  // namespace

TileCall PanelBlock::call_for(Range depth, int64_t step) const {
  const bool is_grouped = format->groups > 1;
  const int64_t group_at = is_grouped ? depth.first / format->group_depth * format->row_bytes() : 0;
  return {.elements = data + format->elements_at(depth.first - first_depth),
          .scales = format->has_scales ? data + group_at : nullptr,
          .zeros = format->has_zeros ? data + format->zeros_at() + group_at : nullptr,
          .zeros_are_added = zeros_are_added,
          .offset = format->offset,
          .panel_bytes = format->panel_bytes(),
          .panels = count,
          .groups = is_grouped ? depth.count / format->group_depth : 1,
          .steps = (is_grouped ? format->group_depth : depth.count) / step};
}

StagedRows::StagedRows(const Method& method, const PanelFormat& format, int64_t rows, int64_t depth,
                       Workspace& workspace)
    : method_(method),
      kind_(method.kernels->kind),
      format_(format),
      stride_(conflict_free_stride<std::byte>(depth * kind_.a_element_bytes())),
      depth_{0, depth} {
  rows = round_up(rows, kind_.most_rows());
  narrow_ = data_ = workspace.take<std::byte>(rows * stride_);
  if (kind_.multiplier == Multiplier::Shorts) narrow_ = workspace.take<std::byte>(rows * stride_);
  if (format.a_is_integers && (kind_.scales_groups || format.has_zeros || format.offset != 0))
    group_sums_ = workspace.take<int32_t>(rows * groups());
  if (kind_.scales_groups) zeros_ = workspace.take<int32_t>(rows);
}

void StagedRows::stage(const Source& a, const std::byte* data, Range rows, Range depth) {
  depth_ = depth;
  const int64_t size = format_.a_is_integers ? 1 : kind_.a_element_bytes();
  // Copies `from` to depth `k`, and pads it to `padded`.
  const auto copy = [&](Range from, int64_t k, int64_t padded) {
    std::byte* const start = narrow_ + k * size;
    method_.stager.to_lines(a, data, rows, from, start, stride_);
    for (int64_t i = 0; i < rows.count && padded > from.count; ++i)
      std::memset(start + i * stride_ + from.count * size, 0, (padded - from.count) * size);
  };
  const int64_t group = group_size_ = a.depth.size / format_.groups;
  if (format_.groups == 1 || group == format_.group_depth) {
    copy({depth.first, std::min(depth.count, a.depth.size - depth.first)}, 0, depth.count);
  } else {
    for (int64_t k = 0; k < depth.count; k += format_.group_depth)
      copy({(depth.first + k) / format_.group_depth * group, group}, k, format_.group_depth);
  }
  complete(rows.count);
}

void StagedRows::stage_ones(int64_t unpadded_depth) {
  std::memset(narrow_, 0, depth_.count);
  std::memset(narrow_, 1, unpadded_depth);
  complete(1);
}

void StagedRows::complete(int64_t rows) {
  const int64_t count = groups();
  const int64_t length = depth_.count / count;
  const auto factor =
      static_cast<int32_t>(kind_.scales_groups && !format_.has_zeros ? -format_.offset : 1);
  for (int64_t i = 0; i < rows && group_sums_ != nullptr; ++i) {
    const auto zeros = static_cast<int32_t>(zeros_ != nullptr ? zeros_[i] * group_size_ : 0);
    for (int64_t g = 0; g < count; ++g) {
      group_sums_[i * count + g] =
          factor == 0 ? 0 : factor * (sum_of_bytes(narrow_row(i) + g * length, length) - zeros);
    }
  }
  for (int64_t i = 0; i < rows && narrow_ != data_; ++i) {
    widen_to_shorts(reinterpret_cast<const uint32_t*>(narrow_row(i)), depth_.count / kWordBytes,
                    reinterpret_cast<uint32_t*>(data_ + i * stride_));
  }
  // Subnormals that were left there would slow a tile down.
  if (kind_.multiplier == Multiplier::Floats) clear_spare_rows(rows);
}

void StagedRows::clear_spare_rows(int64_t rows) {
  const int64_t last = (rows - 1) % kind_.most_rows() + 1;
  std::memset(data_ + rows * stride_, 0, (method_.kernels->rows_run(last) - last) * stride_);
}

void StagedRows::multiply(Range rows, const PanelBlock& b, std::byte* sums, int64_t sums_row,
                          bool accumulates, PrefetchStream& prefetch) const {
  const int64_t height = kind_.most_rows();
  const int64_t size = kind_.a_element_bytes();
  const int64_t step = kind_.step();
  // It does not depend on `b`'s packing or on the rows, since it decides the order of the sums.
  const int64_t block_depth = even_part_size(depth_.count, kTileBytesOfA / (height * size),
                                             b.format->groups > 1 ? b.format->group_depth : step);
  for (int64_t k = 0; k < depth_.count; k += block_depth) {
    const int64_t depth = std::min(block_depth, depth_.count - k);
    TileCall call = b.call_for({depth_.first + k, depth}, step);
    call.a_row = stride_;
    call.sums_row = sums_row * kWordBytes;
    call.accumulates = accumulates || k > 0;
    call.group_sums_row = groups() * kWordBytes;
    for (int64_t i = 0; i < rows.count; i += height) {
      call.a = data_ + (rows.first + i) * stride_ + k * size;
      call.sums = sums + i * call.sums_row;
      if (kind_.scales_groups) {
        const int64_t group = k / format_.group_depth;
        call.group_sums = group_sums_ + (rows.first + i) * groups() + group;
        call.row_zeros = zeros_ + rows.first + i;
        call.column_sums = b.column_sums + group * b.count * format_.row_bytes();
        call.writes_column_sums = rows.first + i == 0;
        call.padding_sum = (format_.group_depth - group_size_) * format_.padding();
      }
      prefetch.deal(call, b.count * (depth / step));
      method_.kernels->run(std::min(height, rows.count - i), call);
    }
  }
}

}  // namespace tarry::cpu::gemm
