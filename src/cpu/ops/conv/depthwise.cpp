#include "cpu/ops/conv/depthwise.h"

#include <cstddef>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using DepthwiseCall = DepthwiseKernels::DepthwiseCall;

constexpr int64_t kRows = DepthwiseKernels::kRows;
// Values of K whose offsets are listed at a time, in tables that are small enough for the stack.
constexpr int64_t kKBlock = 128;
// Loading a sum's addend and storing the sum cost as much as this many values of K.
constexpr int64_t kStepsToFinish = 2;

void emit_tile(RoutineEmitter& e) {
  const auto entry = [&](size_t table, const Reg& i) { return e.entry(e.pointer(table), i); };
  const std::vector<Reg> numbers = e.clamped(kRows, e.number(offsetof(DepthwiseCall, rows)));
  const Reg bias = e.pointer(offsetof(DepthwiseCall, bias));
  const Reg accumulates = e.compare("icmp eq", bias, {"null", "ptr"});
  e.loop(integer(0), e.number(offsetof(DepthwiseCall, groups)), e.lanes, [&](const Reg& group) {
    const auto start = [&](size_t base) { return e.at(e.pointer(base), group); };
    std::vector<Reg> rows;
    for (const Reg& i : numbers)
      rows.push_back(
          e.at(start(offsetof(DepthwiseCall, x)), entry(offsetof(DepthwiseCall, x_rows), i)));
    const std::vector<Writer::Variable> sums = e.zeros(kRows);
    e.loop(integer(0), e.number(offsetof(DepthwiseCall, k)), 1, [&](const Reg& k) {
      const Reg right = e.vector(
          e.at(start(offsetof(DepthwiseCall, y)), entry(offsetof(DepthwiseCall, y_steps), k)));
      const Reg step = entry(offsetof(DepthwiseCall, x_steps), k);
      for (size_t i = 0; i < rows.size(); ++i)
        e.accumulate(sums[i], e.vector(e.at(rows[i], step)), right);
    });
    // A short tile repeats its last row, so every addend is loaded before any sum is stored.
    std::vector<std::pair<Reg, Reg>> stores;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Reg target = e.at(start(offsetof(DepthwiseCall, c)),
                              entry(offsetof(DepthwiseCall, c_rows), numbers[i]));
      const Reg addend = e.vector(e.select(accumulates, target, e.at(bias, group)));
      stores.emplace_back(target, e.op("fadd", e.get(sums[i]), addend));
    }
    for (const auto& [target, sum] : stores) e.store(target, sum);
  });
}

// Where each row, column and step of an implicit GEMM lies in its arrays.
template <class T>
class Problem {
 public:
  Problem(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c, int64_t lanes)
      : x_(x),
        y_(y),
        c_(c),
        x_rows_(gemm.x.free),
        c_rows_(gemm.x.result),
        x_steps_(gemm.x.k),
        y_steps_(gemm.y.k),
        y_columns_(all_offsets(gemm.y.free)),
        c_columns_(all_offsets(gemm.y.result)),
        padded_groups_(round_up(gemm.groups, lanes)),
        biases_(columns() * padded_groups_) {
    if (bias == nullptr) return;
    for (int64_t j = 0; j < columns(); ++j) {
      for (int64_t g = 0; g < gemm.groups; ++g)
        biases_[j * padded_groups_ + g] = bias[g * columns() + j];
    }
  }

  int64_t rows() const { return x_rows_.size; }
  int64_t columns() const { return std::ssize(y_columns_); }
  int64_t k_size() const { return x_steps_.size; }

  // Computes every column of these rows, in `groups` groups from `group` on.
  void compute(void (*tile)(const DepthwiseCall*), int64_t first_row, int64_t end_row,
               int64_t group, int64_t groups) const {
    std::array<int64_t, kKBlock> x_steps;
    std::array<int64_t, kKBlock> y_steps;
    std::array<int64_t, kRows> x_rows;
    std::array<int64_t, kRows> c_rows;
    DepthwiseCall call{.x = x_ + group,
                       .x_rows = x_rows.data(),
                       .c_rows = c_rows.data(),
                       .x_steps = x_steps.data(),
                       .y_steps = y_steps.data(),
                       .groups = groups};
    for (int64_t k = 0; k < k_size(); k += kKBlock) {
      call.k = std::min(kKBlock, k_size() - k);
      x_steps_.list(k, call.k, x_steps.data());
      y_steps_.list(k, call.k, y_steps.data());
      for (int64_t i = first_row; i < end_row; i += kRows) {
        call.rows = std::min(kRows, end_row - i);
        x_rows_.list(i, call.rows, x_rows.data());
        c_rows_.list(i, call.rows, c_rows.data());
        for (int64_t j = 0; j < columns(); ++j) {
          call.y = y_ + y_columns_[j] + group;
          call.c = c_ + c_columns_[j] + group;
          call.bias = k == 0 ? &biases_[j * padded_groups_ + group] : nullptr;
          tile(&call);
        }
      }
    }
  }

 private:
  static std::vector<int64_t> all_offsets(const Axes& axes) {
    const Offsets offsets(axes);
    std::vector<int64_t> all(offsets.size);
    offsets.list(0, offsets.size, all.data());
    return all;
  }

  const T* x_;
  const T* y_;
  T* c_;
  Offsets x_rows_, c_rows_, x_steps_, y_steps_;
  std::vector<int64_t> y_columns_, c_columns_;
  int64_t padded_groups_;
  std::vector<T> biases_;  // by column and then group; zeros if there is no bias
};

}  // namespace

void DepthwiseKernels::emit(RoutineEmitter& e) {
  e.define("depthwise", tile_, [&] { emit_tile(e); });
}

// Threads divide whichever there are more of: tiles of rows, or vectors of groups.
template <class T>
void DepthwiseKernels::run(const ImplicitGemm& gemm, const T* x, const T* y, const T* bias, T* c,
                           const Threads& threads) const {
  const Problem<T> p(gemm, x, y, bias, c, lanes);
  const int64_t tiles = ceil_div(p.rows(), kRows);
  const int64_t vectors = ceil_div(gemm.groups, lanes);
  const auto work = static_cast<double>(kRows * p.columns() * (p.k_size() + kStepsToFinish));
  if (tiles > vectors) {
    run_ranges(threads, tiles, work * static_cast<double>(vectors),
               [&](int64_t start, int64_t end) {
                 p.compute(tile_, start * kRows, std::min(end * kRows, p.rows()), 0, gemm.groups);
               });
  } else {
    run_ranges(threads, vectors, work * static_cast<double>(tiles),
               [&](int64_t start, int64_t end) {
                 p.compute(tile_, 0, p.rows(), start * lanes, (end - start) * lanes);
               });
  }
}

template void DepthwiseKernels::run(const ImplicitGemm&, const float*, const float*, const float*,
                                    float*, const Threads&) const;
template void DepthwiseKernels::run(const ImplicitGemm&, const double*, const double*,
                                    const double*, double*, const Threads&) const;

}  // namespace tarry::cpu
