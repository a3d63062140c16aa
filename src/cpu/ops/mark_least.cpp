// A radix select finds the first key that is not marked. Each round adds up the weights by one
// digit of the keys, and keeps only the elements whose digit is the one at which the limit is
// passed.
#include "cpu/ops/routines.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "cpu/support/wide_vectors.h"

namespace tarry::cpu {
namespace {

constexpr uint32_t kDigits = 1 << 11;
constexpr std::array kShifts{21, 10, 0};
constexpr double kWorkPerElement = 8;

// In the order of the floats, with the two zeros equal and NaN last.
uint32_t rank_of(float x) {
  const auto bits = std::bit_cast<uint32_t>(x + 0.F);
  const uint32_t flipped =
      bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 1U << 31);
  return flipped | (x != x ? UINT32_MAX : 0);  // NOLINT(misc-redundant-expression)
}

// The index of the first element in order that takes the sum past `limit`, or else of the last.
// `candidates` has room for an index of each.
int64_t first_unmarked(std::span<const uint32_t> ranks, Matrix<const float> weights, double limit,
                       int64_t* candidates) {
  // An element without weight cannot be the one, and after a top-k most have none.
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(ranks); ++i) {
    candidates[count] = i;
    count += int{*weights.at(0, i) != 0};
  }
  double below = 0;
  for (const int shift : kShifts) {
    const auto digit_of = [&](int64_t i) { return ranks[i] >> shift & (kDigits - 1); };
    std::array<double, kDigits> sums{};
    for (const int64_t i : std::span(candidates, count)) sums[digit_of(i)] += *weights.at(0, i);
    uint32_t digit = 0;
    for (; digit < kDigits && below + sums[digit] <= limit; ++digit) below += sums[digit];
    if (digit == kDigits && shift == kShifts[0])
      return std::ranges::minmax_element(ranks).max - ranks.begin();
    // After the first round, only rounding can leave the limit unpassed.
    if (digit == kDigits)
      return *std::ranges::minmax_element(candidates, candidates + count, {}, [&](int64_t i) {
                return ranks[i];
              }).max;
    int64_t kept = 0;
    for (const int64_t i : std::span(candidates, count)) {
      candidates[kept] = i;
      kept += int{digit_of(i) == digit};
    }
    count = kept;
  }
  // The rest are equal, and in the order of their indices.
  const std::span rest(candidates, count);
  for (const int64_t i : rest) {
    below += *weights.at(0, i);
    if (!(below <= limit)) return i;
  }
  return rest.empty() ? 0 : rest.back();
}

}  // namespace

Routine prepare_mark_least(const std::vector<ArrayType>& operands, const Threads& threads) {
  const int64_t rows = operands[0].shape[0];
  const int64_t length = operands[0].shape[1];
  const double work = kWorkPerElement * static_cast<double>(length);
  const auto run = [=, threads = &threads](const Routine::Frame& frame) {
    const auto row_of = [&](size_t i, int64_t row) {
      const ir::Dims& strides = operands[i].strides;
      return Matrix<const float>{reinterpret_cast<const float*>(frame.operands[i]), strides[0],
                                 strides[1]}
          .from(row, 0);
    };
    run_ranges(*threads, rows, work, [&](int64_t start, int64_t end) {
      Workspace workspace;
      auto* const ranks = workspace.take<uint32_t>(length);
      auto* const candidates = workspace.take<int64_t>(length);
      for (int64_t row = start; row < end; ++row) {
        const Matrix<const float> keys = row_of(0, row);
        with_wide_vectors([&] {
          for (int64_t i = 0; i < length && keys.column != 1; ++i)
            ranks[i] = rank_of(*keys.at(0, i));
          const int64_t contiguous = keys.column == 1 ? length : 0;
#pragma omp simd
          for (int64_t i = 0; i < contiguous; ++i) ranks[i] = rank_of(keys.data[i]);
        });
        // A limit below zero marks nothing, not even what has no weight.
        const double limit = *row_of(2, row).data;
        const int64_t first =
            first_unmarked({ranks, static_cast<size_t>(length)}, row_of(1, row), limit, candidates);
        const uint32_t edge = limit >= 0 ? ranks[first] : 0;
        auto* const marks = reinterpret_cast<uint8_t*>(frame.results[0]) + row * length;
        with_wide_vectors([=] {
#pragma omp simd
          for (int64_t i = 0; i < first; ++i) marks[i] = ranks[i] <= edge;
#pragma omp simd
          for (int64_t i = first; i < length; ++i) marks[i] = ranks[i] < edge;
        });
      }
    });
  };
  return {.run = run,
          .scratch_bytes = std::min<int64_t>(rows, threads.count()) * length *
                           int64_t{sizeof(uint32_t) + sizeof(int64_t)},
          .work = rows * static_cast<int64_t>(work)};
}

}  // namespace tarry::cpu
