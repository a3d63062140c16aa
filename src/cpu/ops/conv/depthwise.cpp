#include "cpu/ops/conv/depthwise.h"

#include <cstddef>

#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using Call = DepthwiseKernels::Call;

constexpr int64_t kDepth = 128;

void emit_tile(RoutineEmitter& e) {
  const auto entry = [&](size_t table, const Reg& i) { return e.entry(e.pointer(table), i); };
  const std::vector<Reg> numbers =
      e.clamped(DepthwiseKernels::kRows, e.number(offsetof(Call, count)));
  const Reg bias = e.pointer(offsetof(Call, bias));
  const Reg adds = e.compare("icmp eq", bias, {"null", "ptr"});
  e.loop(integer(0), e.number(offsetof(Call, groups)), e.lanes, [&](const Reg& group) {
    const auto start = [&](size_t base) { return e.at(e.pointer(base), group); };
    std::vector<Reg> rows;
    for (const Reg& i : numbers)
      rows.push_back(e.at(start(offsetof(Call, x)), entry(offsetof(Call, rows), i)));
    const std::vector<Writer::Variable> sums = e.zeros(DepthwiseKernels::kRows);
    e.loop(integer(0), e.number(offsetof(Call, depth)), 1, [&](const Reg& k) {
      const Reg right = e.vector(e.at(start(offsetof(Call, y)), entry(offsetof(Call, y_steps), k)));
      const Reg step = entry(offsetof(Call, x_steps), k);
      for (size_t i = 0; i < rows.size(); ++i)
        e.accumulate(sums[i], e.vector(e.at(rows[i], step)), right);
    });
    // Every load precedes every store, since rows may repeat.
    std::vector<std::pair<Reg, Reg>> stores;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Reg place = e.at(start(offsetof(Call, c)), entry(offsetof(Call, results), numbers[i]));
      const Reg addend = e.vector(e.select(adds, place, e.at(bias, group)));
      stores.emplace_back(place, e.op("fadd", e.get(sums[i]), addend));
    }
    for (const auto& [place, sum] : stores) e.store(place, sum);
  });
}

}  // namespace

void DepthwiseKernels::emit(RoutineEmitter& e) {
  e.define("lanewise", tile_, [&] { emit_tile(e); });
}

template <class T>
void DepthwiseKernels::contract(const ImplicitGemm& shape, const T* x, const T* y, const T* bias,
                                T* c, const Threads& threads) const {
  const Offsets rows(shape.x.own);
  const Offsets results(shape.x.result);
  const Offsets x_steps(shape.x.depth);
  const Offsets y_steps(shape.y.depth);
  const Offsets columns(shape.y.own);
  std::vector<int64_t> y_columns(columns.size);
  std::vector<int64_t> c_columns(columns.size);
  columns.list(0, columns.size, y_columns.data());
  Offsets(shape.y.result).list(0, columns.size, c_columns.data());
  const int64_t vectors = ceil_div(shape.groups, lanes);
  std::vector<T> biases(columns.size * vectors * lanes);
  for (int64_t j = 0; j < columns.size && bias != nullptr; ++j) {
    for (int64_t g = 0; g < shape.groups; ++g)
      biases[j * vectors * lanes + g] = bias[g * columns.size + j];
  }

  const auto part = [&](int64_t first, int64_t end, int64_t group, int64_t groups) {
    std::array<int64_t, kDepth> x_offsets;
    std::array<int64_t, kDepth> y_offsets;
    std::array<int64_t, kRows> sources;
    std::array<int64_t, kRows> targets;
    for (int64_t k = 0; k < x_steps.size; k += kDepth) {
      const int64_t depth = std::min(kDepth, x_steps.size - k);
      x_steps.list(k, depth, x_offsets.data());
      y_steps.list(k, depth, y_offsets.data());
      for (int64_t i = first; i < end; i += kRows) {
        const int64_t count = std::min(kRows, end - i);
        rows.list(i, count, sources.data());
        results.list(i, count, targets.data());
        for (int64_t j = 0; j < columns.size; ++j) {
          const Call call{x + group,
                          y + y_columns[j] + group,
                          c + c_columns[j] + group,
                          k == 0 ? &biases[j * vectors * lanes + group] : nullptr,
                          sources.data(),
                          targets.data(),
                          x_offsets.data(),
                          y_offsets.data(),
                          count,
                          depth,
                          groups};
          tile_(&call);
        }
      }
    }
  };
  const int64_t tiles = ceil_div(rows.size, kRows);
  const auto work = static_cast<double>(kRows * columns.size * (x_steps.size + 2));
  if (tiles > vectors) {
    return run_ranges(threads, tiles, work * static_cast<double>(vectors),
                      [&](int64_t start, int64_t end) {
                        part(start * kRows, std::min(end * kRows, rows.size), 0, shape.groups);
                      });
  }
  run_ranges(threads, vectors, work * static_cast<double>(tiles), [&](int64_t start, int64_t end) {
    part(0, rows.size, start * lanes, (end - start) * lanes);
  });
}

template void DepthwiseKernels::contract(const ImplicitGemm&, const float*, const float*,
                                         const float*, float*, const Threads&) const;
template void DepthwiseKernels::contract(const ImplicitGemm&, const double*, const double*,
                                         const double*, double*, const Threads&) const;

}  // namespace tarry::cpu
