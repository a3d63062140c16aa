#include "cpu/routines.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "cpu/parallel.h"
#include "runtime/philox.h"

namespace tarry::cpu {
namespace {

using ir::Combine;
using ir::Dims;
using ir::DType;

// Below this, skipping a run costs more than copying it.
constexpr int64_t kShortRunBytes = 256;

// Calls `visit(positions)` for each index of the first `rank` dimensions, in order.
template <size_t N, class Visit>
void for_each_index(const Dims& shape, size_t rank, const std::array<const Dims*, N>& strides,
                    std::array<int64_t, N> positions, const Visit& visit, size_t dim = 0) {
  if (dim == rank) return visit(positions);
  for (int64_t i = 0; i < shape[dim]; ++i) {
    for_each_index(shape, rank, strides, positions, visit, dim + 1);
    for (size_t k = 0; k < N; ++k) positions[k] += (*strides[k])[dim];
  }
}

// A region as runs of consecutive elements.
class Runs {
 public:
  explicit Runs(const ir::Strided& region) {
    const Dims order = ir::memory_order(region.strides);
    starts_ = ir::coalesce(
        {ir::permuted(region.shape, order), ir::permuted(region.strides, order), region.offset});
    rank_ = starts_.shape.size();
    if (rank_ > 0 && starts_.strides.back() == 1) length_ = starts_.shape[--rank_];
  }

  int64_t length() const { return length_; }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for_each_index<1>(starts_.shape, rank_, {&starts_.strides}, {starts_.offset},
                      [&](const auto& at) { visit(at[0]); });
  }

 private:
  ir::Strided starts_;
  size_t rank_;
  int64_t length_ = 1;
};

template <Combine kCombine, class T>
T combined(T old, T update) {
  if constexpr (kCombine == Combine::Add) return old + update;
  if constexpr (kCombine == Combine::Mul) return old * (update * 1U);  // small types must wrap
  if constexpr (kCombine == Combine::Max)
    return std::isnan(update) ? update : std::max(old, update);
  if constexpr (kCombine == Combine::Min)
    return std::isnan(update) ? update : std::min(old, update);
  return update;
}

// In the order of the updates, so that repeated indices give eager's sums and its last writer.
template <class T, Combine kCombine>
Routine scatter(int64_t dim, const std::vector<ArrayType>& operands) {
  Dims target_strides = operands[0].strides;
  const int64_t step = std::exchange(target_strides[dim], 0);
  return {[=, limit = operands[0].shape[dim], shape = operands[2].shape,
           index_strides = operands[1].strides,
           update_strides = operands[2].strides](const Routine::Frame& frame) {
    const auto update_row = [&](const std::array<int64_t, 3>& at) {
      T* target = reinterpret_cast<T*>(frame.results[0]) + at[0];
      const int64_t* index = reinterpret_cast<const int64_t*>(frame.operands[1]) + at[1];
      const T* update = reinterpret_cast<const T*>(frame.operands[2]) + at[2];
      const auto put = [](T& to, T value) { to = combined<kCombine>(to, value); };
      const int64_t count = shape.back();
      if (index_strides.back() == 0 && target_strides.back() == 1 && update_strides.back() == 1) {
        if (*index < 0 || *index >= limit) return;
        target += *index * step;
        for (int64_t i = 0; i < count; ++i) put(target[i], update[i]);
        return;
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t where = index[i * index_strides.back()];
        if (where < 0 || where >= limit) continue;
        put(target[i * target_strides.back() + where * step], update[i * update_strides.back()]);
      }
    };
    for_each_index<3>(shape, shape.size() - 1, {&target_strides, &index_strides, &update_strides},
                      {}, update_row);
  }};
}

// Only an order needs signs, and only arithmetic needs floats.
template <Combine kCombine>
Routine scatter_any(int64_t dim, const std::vector<ArrayType>& operands) {
  const DType dtype = operands[0].dtype;
  if constexpr (kCombine != Combine::Replace) {
    if (dtype == DType::F32) return scatter<float, kCombine>(dim, operands);
    if (dtype == DType::F64) return scatter<double, kCombine>(dim, operands);
  }
  const auto as = [&]<class T>(T) {
    constexpr bool kOrdered = kCombine == Combine::Max || kCombine == Combine::Min;
    return scatter<std::conditional_t<kOrdered, T, std::make_unsigned_t<T>>, kCombine>(dim,
                                                                                       operands);
  };
  if (dtype <= DType::U8) return as(uint8_t{});
  if (size_of(dtype) == 1) return as(int8_t{});
  if (size_of(dtype) == 2) return as(int16_t{});
  return size_of(dtype) == 4 ? as(int32_t{}) : as(int64_t{});
}

template <class Draw>
void fill(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
          int64_t counter, const Draw& draw) {
  run_ranges(threads, count, 20, [&](int64_t start, int64_t end) {
    const auto fill_as = [&]<class T>(T* values) {
      for (int64_t i = start; i < end; ++i) {
        draw(values[i], runtime::philox::bits(key, static_cast<uint64_t>(counter) + i));
      }
    };
    dtype == DType::F32 ? fill_as(static_cast<float*>(out)) : fill_as(static_cast<double*>(out));
  });
}

}  // namespace

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes) {
  if (bytes == 0) return;
  run_ranges(threads, static_cast<int64_t>(bytes), 0.1, [&](int64_t start, int64_t end) {
    std::memcpy(to + start, from + start, end - start);
  });
}

std::vector<Gap> gaps_around(int64_t bytes, const ir::Strided& region, int size) {
  const Runs runs(region);
  const bool mostly_replaced = 2 * ir::product(region.shape) * size >= bytes;
  if (!mostly_replaced || runs.length() * size < kShortRunBytes) return {{0, bytes}};
  std::vector<Gap> gaps;
  int64_t done = 0;
  runs.for_each([&](int64_t start) {
    gaps.push_back({done, start * size});
    done = (start + runs.length()) * size;
  });
  gaps.push_back({done, bytes});
  return gaps;
}

void copy_gaps(std::span<const Gap> gaps, const std::byte* from, std::byte* to, int64_t start,
               int64_t end) {
  auto gap = std::ranges::upper_bound(gaps, start, {}, &Gap::end);
  for (; gap != gaps.end() && gap->start < end; ++gap) {
    const int64_t first = std::max(gap->start, start);
    std::memcpy(to + first, from + first, std::min(gap->end, end) - first);
  }
}

void paste(const std::byte* from, std::byte* to, const ir::Strided& region, int size) {
  const Runs runs(region);
  runs.for_each([&](int64_t start) {
    std::memcpy(to + start * size, from, runs.length() * size);
    from += runs.length() * size;
  });
}

Routine prepare_scatter(const ir::Node& node, const std::vector<ArrayType>& operands) {
  const int64_t dim = node.attrs[0];
  switch (static_cast<Combine>(node.attrs[1])) {
    case Combine::Add: return scatter_any<Combine::Add>(dim, operands);
    case Combine::Mul: return scatter_any<Combine::Mul>(dim, operands);
    case Combine::Max: return scatter_any<Combine::Max>(dim, operands);
    case Combine::Min: return scatter_any<Combine::Min>(dim, operands);
    default: return scatter_any<Combine::Replace>(dim, operands);
  }
}

void fill_uniform(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter) {
  fill(threads, dtype, out, count, key, counter,
       []<class T>(T& value, uint64_t bits) { value = runtime::philox::uniform<T>(bits); });
}

// Box and Muller's transform, on the two halves of one draw.
void fill_normal(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter) {
  fill(threads, dtype, out, count, key, counter, []<class T>(T& value, uint64_t bits) {
    const T unit = (static_cast<T>(bits >> 32) + T(0.5)) * T(0x1p-32);
    const T angle = static_cast<T>(bits & 0xffffffff) * T(0x1p-31 * std::numbers::pi);
    value = std::sqrt(-2 * std::log(unit)) * std::cos(angle);
  });
}

}  // namespace tarry::cpu
