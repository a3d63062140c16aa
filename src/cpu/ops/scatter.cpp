// Each element of the target gets its updates in their order, so that repeated indices give eager's
// sums and eager's last writer. So threads divide the target among them, and never the updates of
// one element.
#include "cpu/ops/routines.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "cpu/support/indices.h"
#include "cpu/support/parallel.h"
#include "cpu/support/undo_log.h"
#include "cpu/support/wide_vectors.h"
#include "ir/library.h"
#include "ir/text.h"

namespace tarry::cpu {
namespace {

using ir::Combine;
using ir::Dims;
using ir::DType;

// Threads that divide the range of indices must each read every index. That pays only if an index
// moves a row of at least this many elements.
constexpr int64_t kLongRow = 16;
// A shorter row is quicker to move element by element.
constexpr int64_t kShortRow = 8;
// In vector instructions for each update.
constexpr double kWorkInRows = 0.5;
constexpr double kWorkAlone = 2;
// The rows that a thread picks out as its own at a time, and how many ahead it prefetches.
constexpr int64_t kBatchRows = 256;
constexpr int64_t kRowsAhead = 4;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kMostPrefetchedBytes = 4 * kLineBytes;

enum Array : uint8_t { kTarget, kIndex, kUpdate, kPicks, kScale, kArrays };
using Positions = std::array<int64_t, kArrays>;
using Pointers = std::array<std::byte*, kArrays + 1>;  // `alpha` comes last

struct Scatter {
  // One task: the updates in a box of `shape` whose indices lie in [`low`, `high`).
  struct Part {
    Dims shape;
    Positions start;  // of the box
    int64_t low;
    int64_t high;
  };

  Scatter(const ir::ScatterAttrs& attrs, const std::vector<ArrayType>& operands)
      : limit(attrs.target.shape[attrs.dim]),
        step(attrs.target.strides[attrs.dim]),
        table_rows(operands[kUpdate].shape[attrs.dim]),
        table_step(attrs.picks ? operands[kUpdate].strides[attrs.dim] : 0) {
    const Dims& whole = operands[kIndex].shape;
    const auto stride_of = [&](size_t array, int64_t d) -> int64_t {
      const bool is_indexed =
          d == attrs.dim && (array == kTarget || (array == kUpdate && attrs.picks));
      if (is_indexed || (array == kPicks && !attrs.picks) || (array == kScale && !attrs.scale))
        return 0;
      return array == kTarget ? attrs.target.strides[d] : operands[array].strides[d];
    };
    // Adjacent dimensions become one where they can, and the first is padding.
    shape = {1};
    strides.fill({0});
    for (int64_t d = 0; d < std::ssize(whole); ++d) {
      if (whole[d] == 1 && d != attrs.dim) continue;
      bool merges = d != attrs.dim && shape.size() > 1 && dim + 1 != std::ssize(shape);
      for (size_t k = 0; k < kArrays; ++k)
        merges &= strides[k].back() == stride_of(k, d) * whole[d];
      if (d == attrs.dim) dim = std::ssize(shape);
      if (!merges) shape.push_back(1);
      shape.back() *= whole[d];
      for (size_t k = 0; k < kArrays; ++k) {
        strides[k].resize(shape.size());
        strides[k].back() = stride_of(k, d);
      }
    }
    moves_rows =
        strides[kIndex].back() == 0 && strides[kTarget].back() == 1 && strides[kUpdate].back() == 1;
    segment = shape.back();
    ensure(moves_rows || !attrs.picks, "a scatter can gather only whole rows");
    if (moves_rows) join_heads();
  }

  // Where each head of a row has a scale of its own, the heads still make one row.
  void join_heads() {
    const int64_t heads = std::ssize(shape) - 2;
    if (heads <= dim || strides[kIndex][heads] != 0 || strides[kPicks][heads] != 0 ||
        strides[kTarget][heads] != segment || strides[kUpdate][heads] != segment) {
      return;
    }
    scale_step = strides[kScale][heads];
    shape.back() *= shape[heads];
    shape.erase(shape.begin() + heads, shape.end() - 1);
    for (Dims& each : strides) each.erase(each.begin() + heads, each.end() - 1);
  }

  // Divides an outer dimension that is not indexed, or failing that the range of the indices.
  std::vector<Part> parts(const Threads& threads) const {
    const double work =
        static_cast<double>(ir::product(shape)) * (moves_rows ? kWorkInRows : kWorkAlone);
    const int64_t team = team_for(threads, static_cast<int64_t>(work));
    std::vector<Part> all(team, {shape, {}, 0, limit});
    for (int64_t d = 0; d < std::ssize(shape); ++d) {
      const bool is_innermost = d + 1 == std::ssize(shape);
      if (d == dim || splits_per_job(shape[d], team) > 1) continue;
      if (is_innermost && (strides[kIndex][d] == 0 || shape[d] < kLongRow * team * 2)) continue;
      for (int64_t t = 0; t < team; ++t) {
        const int64_t first = shape[d] * t / team;
        all[t].shape[d] = shape[d] * (t + 1) / team - first;
        for (size_t k = 0; k < kArrays; ++k) all[t].start[k] = first * strides[k][d];
      }
      return all;
    }
    if (strides[kIndex].back() != 0 || shape.back() < kLongRow) return {all[0]};
    for (int64_t t = 0; t < team; ++t) {
      all[t].low = limit * t / team;
      all[t].high = limit * (t + 1) / team;
    }
    return all;
  }

  // Calls `visit` for each index of all but the part's last `inner` dimensions.
  template <class Visit>
  void for_each(const Part& part, size_t inner, const Visit& visit) const {
    std::array<const Dims*, kArrays> pointers{};
    for (size_t k = 0; k < kArrays; ++k) pointers[k] = &strides[k];
    for_each_index(part.shape, shape.size() - inner, pointers, part.start, visit);
  }

  Positions strides_along(size_t d) const {
    Positions along{};
    for (size_t k = 0; k < kArrays; ++k) along[k] = strides[k][d];
    return along;
  }

  int64_t limit;       // the target's extent along `dim`
  int64_t step;        // its stride there, for which `strides` has 0
  int64_t table_rows;  // the same two for a table that the updates are gathered from
  int64_t table_step;
  int64_t dim = -1;
  Dims shape;  // of the updates; it has at least two dimensions
  std::array<Dims, kArrays> strides;
  bool moves_rows = false;  // whether each index stands for a contiguous row of updates
  int64_t segment = 0;      // the elements of such a row that have one scale
  int64_t scale_step = 0;   // from one segment to the next
};

// The two 16-bit floats, whose sums are rounded at each step as eager's are.
struct BFloat16 {
  BFloat16 operator+(BFloat16 other) const {
    const float sum = widened() + other.widened();
    const auto wide = std::bit_cast<uint32_t>(sum);
    return {
        static_cast<uint16_t>(std::isnan(sum) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
  float widened() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};
#ifdef __aarch64__
using Float16 = __fp16;
#else
__extension__ using Float16 = _Float16;
#endif

template <Combine kCombine, class T>
T combined(T old, T update) {
  if constexpr (kCombine == Combine::Add) return old + update;
  if constexpr (kCombine == Combine::Mul)
    return old * (update * 1U);  // unsigned, so that small types wrap and do not overflow an int
  if constexpr (kCombine == Combine::Max) return update > old || std::isnan(update) ? update : old;
  if constexpr (kCombine == Combine::Min) return update < old || std::isnan(update) ? update : old;
  return update;
}

template <class T, Combine kCombine>
void update_elements(const Scatter& how, const Scatter::Part& part, const Pointers& arrays) {
  const size_t outer = how.shape.size() - 2;
  how.for_each(part, 2, [&](const Positions& at) {
    T* target = reinterpret_cast<T*>(arrays[kTarget]) + at[kTarget];
    const int64_t* index = reinterpret_cast<const int64_t*>(arrays[kIndex]) + at[kIndex];
    const T* update = reinterpret_cast<const T*>(arrays[kUpdate]) + at[kUpdate];
    // Copies, which the compiler knows that no store changes.
    const Positions down = how.strides_along(outer);
    const Positions along = how.strides_along(outer + 1);
    const auto [low, high, step, count] =
        std::array{part.low, part.high, how.step, part.shape.back()};
    for (int64_t left = part.shape[outer]; left > 0; --left) {
      const bool is_skipped = along[kIndex] == 0 && (*index < low || *index >= high);
      for (int64_t i = 0; i < count && !is_skipped; ++i) {
        const int64_t where = index[i * along[kIndex]];
        if (where < low || where >= high) continue;
        T& to = target[i * along[kTarget] + where * step];
        to = combined<kCombine>(to, update[i * along[kUpdate]]);
      }
      target += down[kTarget];
      index += down[kIndex];
      update += down[kUpdate];
    }
  });
}

template <class T>
struct Row {
  T* to;
  const T* from;
  const T* scale;
};

// Lists those of some rows that belong to the part. A branch on that would be mispredicted.
template <class T>
int64_t own_rows(const Scatter& how, const Scatter::Part& part, const Pointers& arrays,
                 Positions at, int64_t count, Row<T>* rows) {
  const Positions along = how.strides_along(how.shape.size() - 2);
  const auto* const indices = reinterpret_cast<const int64_t*>(arrays[kIndex]);
  const auto* const picks = reinterpret_cast<const int64_t*>(arrays[kPicks]);
  const auto last_pick = static_cast<uint64_t>(how.table_rows - 1);
  const auto [low, high] = std::pair(part.low, part.high);
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto place = [&](Array array) { return at[array] + i * along[array]; };
    const int64_t index = indices[place(kIndex)];
    // A mask leaves long runs of these.
    if (index < 0) continue;
    const int64_t nearest = std::min(std::max(index, low), high - 1);
    const auto pick = static_cast<int64_t>(
        picks != nullptr ? std::min<uint64_t>(picks[place(kPicks)], last_pick) : 0);
    rows[found] = {
        reinterpret_cast<T*>(arrays[kTarget]) + place(kTarget) + nearest * how.step,
        reinterpret_cast<const T*>(arrays[kUpdate]) + place(kUpdate) + pick * how.table_step,
        reinterpret_cast<const T*>(arrays[kScale]) + place(kScale)};
    found += nearest == index ? 1 : 0;
  }
  return found;
}

template <class T, Combine kCombine>
void update_row(const Row<T>& row, int64_t length, int64_t segment, int64_t scale_step,
                const T* last_factor) {
  T* const to = row.to;
  const T* const from = row.from;
  if constexpr (std::is_floating_point_v<T> && kCombine == Combine::Add) {
    const T alpha = last_factor != nullptr ? *last_factor : 1;
    const T* scale = row.scale;
    for (int64_t start = 0; start < length && scale != nullptr;
         start += segment, scale += scale_step) {
      const T factor = *scale;
#pragma omp simd
      for (int64_t i = start; i < start + segment; ++i) to[i] += from[i] * factor * alpha;
    }
    if (scale != nullptr) return;
  }
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) to[i] = combined<kCombine>(to[i], from[i]);
}

template <class T, Combine kCombine>
void update_part(const Scatter& how, const Scatter::Part& part, const Pointers& arrays) {
  if (part.low == part.high) return;
  if (!how.moves_rows || (how.shape.back() < kShortRow && arrays[kPicks] == nullptr))
    return update_elements<T, kCombine>(how, part, arrays);
  const size_t outer = how.shape.size() - 2;
  const Positions along = how.strides_along(outer);
  const int64_t length = part.shape.back();
  const int64_t prefetched = std::min<int64_t>(length * sizeof(T), kMostPrefetchedBytes);
  std::array<Row<T>, kBatchRows + 1> rows;
  int64_t count = 0;
  const auto update_rows = [&] {
    for (int64_t i = 0; i < count; ++i) {
      const Row<T>& ahead = rows[std::min(i + kRowsAhead, count - 1)];
      for (int64_t at = 0; at < prefetched; at += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const std::byte*>(ahead.to) + at);
        __builtin_prefetch(reinterpret_cast<const std::byte*>(ahead.from) + at);
      }
      update_row<T, kCombine>(rows[i], length, how.segment, how.scale_step,
                              reinterpret_cast<const T*>(arrays.back()));
    }
    count = 0;
  };
  how.for_each(part, 2, [&](Positions at) {
    for (int64_t left = part.shape[outer]; left > 0;) {
      const int64_t taken = std::min(left, kBatchRows - count);
      count += own_rows(how, part, arrays, at, taken, &rows[count]);
      if (2 * count >= kBatchRows) with_wide_vectors(update_rows);
      for (size_t k = 0; k < kArrays; ++k) at[k] += taken * along[k];
      left -= taken;
    }
  });
  with_wide_vectors(update_rows);
}

void save_targets(const Scatter& how, const Pointers& arrays, int64_t size, UndoLog& undo) {
  const auto bytes = static_cast<size_t>(how.moves_rows ? how.shape.back() * size : size);
  how.for_each({how.shape}, how.moves_rows ? 1 : 0, [&](const Positions& at) {
    const int64_t index = reinterpret_cast<const int64_t*>(arrays[kIndex])[at[kIndex]];
    if (index >= 0 && index < how.limit)
      undo.save({arrays[kTarget] + (at[kTarget] + index * how.step) * size, bytes});
  });
}

using Update = void (*)(const Scatter&, const Scatter::Part&, const Pointers&);

// To keep the instantiations few, integers are unsigned unless they are compared, and floats that
// are only replaced move as integers.
template <Combine kCombine>
Update update_for(DType dtype) {
  if constexpr (kCombine != Combine::Replace) {
    if (dtype == DType::F32) return update_part<float, kCombine>;
    if (dtype == DType::F64) return update_part<double, kCombine>;
  }
  if constexpr (kCombine == Combine::Add) {
    if (dtype == DType::BF16) return update_part<BFloat16, kCombine>;
    if (dtype == DType::F16) return update_part<Float16, kCombine>;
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
  const ir::ScatterAttrs attrs =
      node.prim == ir::Prim::ScatterInto
          ? ir::ScatterAttrs::unpack(node.attrs)
          : ir::ScatterAttrs{.dim = node.attrs[0],
                             .combine = static_cast<Combine>(node.attrs[1]),
                             .target = {operands[kTarget].shape, operands[kTarget].strides}};
  const DType dtype = operands[kTarget].dtype;
  return {[how = Scatter(attrs, operands), update = update_for(attrs.combine, dtype), attrs,
           size = int64_t{size_of(dtype)}, threads = &threads](const Routine::Frame& frame) {
    const int64_t shift =
        attrs.shift ? *reinterpret_cast<const int64_t*>(frame.operands.back()) : 0;
    const Pointers arrays{frame.results[0] + (attrs.target.offset + shift) * size,
                          frame.operands[kIndex],
                          frame.operands[kUpdate],
                          attrs.picks ? frame.operands[kPicks] : nullptr,
                          attrs.scale ? frame.operands[kScale] : nullptr,
                          attrs.alpha ? frame.operands[kArrays] : nullptr};
    if (frame.undo != nullptr) save_targets(how, arrays, size, *frame.undo);
    const std::vector<Scatter::Part> parts = how.parts(*threads);
    run_tasks(*threads, std::ssize(parts), std::ssize(parts),
              [&](int64_t i) { update(how, parts[i], arrays); });
  }};
}

}  // namespace tarry::cpu
