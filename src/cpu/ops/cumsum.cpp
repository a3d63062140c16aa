#include "cpu/ops/routines.h"

#include <algorithm>
#include <array>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "cpu/support/wide_vectors.h"

namespace tarry::cpu {
namespace {

using ir::DType;

constexpr int64_t kLeastColumns = 8;
constexpr int64_t kColumnsInTask = 512;

int64_t columns_of(const ir::Node& node, const ArrayType& x) {
  return ir::product({x.shape.begin() + node.attrs[0] + 1, x.shape.end()});
}

// Eager sums floats as doubles.
template <class T, class Total>
Routine along_rows(int64_t rows, int64_t length, const Threads& threads) {
  return {[=, threads = &threads](const Routine::Frame& frame) {
    const auto* const from = reinterpret_cast<const T*>(frame.operands[0]);
    auto* const to = reinterpret_cast<T*>(frame.results[0]);
    run_ranges(*threads, rows, static_cast<double>(length), [&](int64_t start, int64_t end) {
      for (int64_t at = start * length; at < end * length; at += length) {
        Total total = 0;
        for (int64_t j = at; j < at + length; ++j) to[j] = static_cast<T>(total += from[j]);
      }
    });
  }};
}

template <class T, class Total>
Routine routine_for(int64_t matrices, int64_t rows, int64_t columns, const Threads& threads) {
  if (columns == 1) return along_rows<T, Total>(matrices, rows, threads);
  return {[=, threads = &threads](const Routine::Frame& frame) {
    const int64_t parts = ceil_div(columns, kColumnsInTask);
    const int64_t team = team_for(*threads, matrices * rows * columns / 2);
    run_tasks(*threads, team, matrices * parts, [&](int64_t task) {
      const int64_t first = task % parts * kColumnsInTask;
      const int64_t count = std::min(kColumnsInTask, columns - first);
      const int64_t start = task / parts * rows * columns + first;
      std::array<Total, kColumnsInTask> totals;
      std::fill_n(totals.begin(), count, Total{0});
      with_wide_vectors([&] {
        for (int64_t at = start; at < start + rows * columns; at += columns) {
          const T* const from = reinterpret_cast<const T*>(frame.operands[0]) + at;
          T* const to = reinterpret_cast<T*>(frame.results[0]) + at;
#pragma omp simd
          for (int64_t j = 0; j < count; ++j) to[j] = static_cast<T>(totals[j] += from[j]);
        }
      });
    });
  }};
}

}  // namespace

bool has_own_cumsum(const ir::Node& node, const std::vector<ArrayType>& operands) {
  if (node.prim != ir::Prim::Cumsum) return false;
  const ArrayType& x = operands[0];
  return (x.dtype == DType::F32 || x.dtype == DType::F64 || x.dtype == DType::I32 ||
          x.dtype == DType::I64) &&
         ir::Strided{x.shape, x.strides}.is_contiguous();
}

bool is_narrow_cumsum(const ir::Node& node, const ArrayType& x) {
  const int64_t columns = columns_of(node, x);
  return columns > 1 && columns < kLeastColumns;
}

Routine prepare_cumsum(const ir::Node& node, const ArrayType& x, const Threads& threads) {
  const int64_t columns = columns_of(node, x);
  const int64_t rows = x.shape[node.attrs[0]];
  const auto prepare = x.dtype == DType::F32   ? routine_for<float, double>
                       : x.dtype == DType::F64 ? routine_for<double, double>
                       : x.dtype == DType::I32 ? routine_for<uint32_t, uint32_t>
                                               : routine_for<uint64_t, uint64_t>;
  return prepare(ir::product(x.shape) / rows / columns, rows, columns, threads);
}

}  // namespace tarry::cpu
