// Each element of the target gets its updates in their order, so that repeated indices give eager's
// sums and eager's last writer. So threads divide the target among them, and never the updates of
// one element.
#include "cpu/ops/scatter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/support/indices.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using ir::Combine;
using ir::Dims;
using ir::DType;

// Threads that divide the range of indices must each read every index. That pays only if an index
// moves a row of at least this many elements.
constexpr int64_t kLongRow = 16;
// In vector instructions for each update.
constexpr double kWorkInRows = 0.5;
constexpr double kWorkAlone = 2;

struct Scatter {
  // One task: the updates in a box of `shape` whose indices lie in [`low`, `high`).
  struct Part {
    Dims shape;
    std::array<int64_t, 3> start;  // of the box, in each of the three arrays
    int64_t low;
    int64_t high;
  };

  Scatter(int64_t dim, const std::vector<ArrayType>& operands, const Threads& threads)
      : threads(&threads),
        dim(dim),
        limit(operands[0].shape[dim]),
        shape(operands[2].shape),
        strides{operands[0].strides, operands[1].strides, operands[2].strides},
        step(std::exchange(strides[0][dim], 0)),
        moves_rows(strides[1].back() == 0 && strides[0].back() == 1 && strides[2].back() == 1) {}

  // Divides an outer dimension that is not indexed, or failing that the range of the indices.
  std::vector<Part> parts() const {
    const double work =
        static_cast<double>(ir::product(shape)) * (moves_rows ? kWorkInRows : kWorkAlone);
    const int64_t team = team_for(*threads, static_cast<int64_t>(work));
    std::vector<Part> all(team, {shape, {}, 0, limit});
    for (int64_t d = 0; d + 1 < std::ssize(shape); ++d) {
      if (d == dim || splits_per_job(shape[d], team) > 1) continue;
      for (int64_t t = 0; t < team; ++t) {
        const int64_t first = shape[d] * t / team;
        all[t].shape[d] = shape[d] * (t + 1) / team - first;
        for (size_t k = 0; k < strides.size(); ++k) all[t].start[k] = first * strides[k][d];
      }
      return all;
    }
    if (!moves_rows || shape.back() < kLongRow) return {all[0]};
    for (int64_t t = 0; t < team; ++t) {
      all[t].low = limit * t / team;
      all[t].high = limit * (t + 1) / team;
    }
    return all;
  }

  const Threads* threads;
  int64_t dim;
  int64_t limit;                // the target's extent along `dim`
  Dims shape;                   // of the updates
  std::array<Dims, 3> strides;  // of the target, the index and the update
  int64_t step;                 // the target's stride along `dim`, for which `strides` has 0
  bool moves_rows;              // whether each index stands for a contiguous row of updates
};

template <Combine kCombine, class T>
T combined(T old, T update) {
  if constexpr (kCombine == Combine::Add) return old + update;
  if constexpr (kCombine == Combine::Mul)
    return old * (update * 1U);  // unsigned, so that small types wrap and do not overflow an int
  if constexpr (kCombine == Combine::Max)
    return std::isnan(update) ? update : std::max(old, update);
  if constexpr (kCombine == Combine::Min)
    return std::isnan(update) ? update : std::min(old, update);
  return update;
}

template <class T, Combine kCombine>
void update_part(const Scatter& how, const Scatter::Part& part, const Routine::Frame& frame) {
  const auto update_row =
      [&frame, count = part.shape.back(), low = part.low, high = part.high, step = how.step,
       moves_rows = how.moves_rows,
       along = std::array{how.strides[0].back(), how.strides[1].back(), how.strides[2].back()}](
          const std::array<int64_t, 3>& at) {
        T* target = reinterpret_cast<T*>(frame.results[0]) + at[0];
        const int64_t* index = reinterpret_cast<const int64_t*>(frame.operands[1]) + at[1];
        const T* update = reinterpret_cast<const T*>(frame.operands[2]) + at[2];
        if (moves_rows) {
          if (*index < low || *index >= high) return;
          target += *index * step;
#pragma omp simd
          for (int64_t i = 0; i < count; ++i) target[i] = combined<kCombine>(target[i], update[i]);
          return;
        }
        for (int64_t i = 0; i < count; ++i) {
          const int64_t where = index[i * along[1]];
          if (where < low || where >= high) continue;
          T& to = target[i * along[0] + where * step];
          to = combined<kCombine>(to, update[i * along[2]]);
        }
      };
  for_each_index<3>(part.shape, part.shape.size() - 1,
                    {how.strides.data(), &how.strides[1], &how.strides[2]}, part.start, update_row);
}

using Update = void (*)(const Scatter&, const Scatter::Part&, const Routine::Frame&);

// To keep the instantiations few, integers are unsigned unless they are compared, and floats that
// are only replaced move as integers.
template <Combine kCombine>
Update update_for(DType dtype) {
  if constexpr (kCombine != Combine::Replace) {
    if (dtype == DType::F32) return update_part<float, kCombine>;
    if (dtype == DType::F64) return update_part<double, kCombine>;
  }
  const auto as = []<class T>(T) -> Update {
    constexpr bool kOrdered = kCombine == Combine::Max || kCombine == Combine::Min;
    return update_part<std::conditional_t<kOrdered, T, std::make_unsigned_t<T>>, kCombine>;
  };
  if (dtype <= DType::U8) return as(uint8_t{});
  if (size_of(dtype) == 1) return as(int8_t{});
  if (size_of(dtype) == 2) return as(int16_t{});
  return size_of(dtype) == 4 ? as(int32_t{}) : as(int64_t{});
}

Update update_for(Combine combine, DType dtype) {
  switch (combine) {
    case Combine::Add: return update_for<Combine::Add>(dtype);
    case Combine::Mul: return update_for<Combine::Mul>(dtype);
    case Combine::Max: return update_for<Combine::Max>(dtype);
    case Combine::Min: return update_for<Combine::Min>(dtype);
    default: return update_for<Combine::Replace>(dtype);
  }
}

}  // namespace

Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands,
                        const Threads& threads) {
  return {[how = Scatter(node.attrs[0], operands, threads),
           update = update_for(static_cast<Combine>(node.attrs[1]), operands[0].dtype)](
              const Routine::Frame& frame) {
    const std::vector<Scatter::Part> parts = how.parts();
    run_tasks(*how.threads, std::ssize(parts), std::ssize(parts),
              [&](int64_t i) { update(how, parts[i], frame); });
  }};
}

}  // namespace tarry::cpu
