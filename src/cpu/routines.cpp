#include "cpu/routines.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "cpu/indices.h"
#include "cpu/parallel.h"
#include "runtime/philox.h"

namespace tarry::cpu {
namespace {

using ir::Dims;
using ir::DType;

// Below this, skipping a run costs more than copying it.
constexpr int64_t kShortRunBytes = 256;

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
