#include "cpu/support/routines.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "cpu/support/parallel.h"
#include "ir/philox.h"

namespace tarry::cpu {
namespace {

using ir::DType;

// In vector instructions.
constexpr double kWorkPerDraw = 20;
constexpr double kWorkPerCopiedByte = 0.1;

template <class Draw>
void fill(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
          int64_t counter, const Draw& draw) {
  run_ranges(threads, count, kWorkPerDraw, [&](int64_t start, int64_t end) {
    const auto fill_as = [&]<class T>(T* values) {
      for (int64_t i = start; i < end; ++i) {
        draw(values[i], ir::philox::bits(key, static_cast<uint64_t>(counter) + i));
      }
    };
    if (dtype == DType::F32) {
      fill_as(static_cast<float*>(out));
    } else {
      fill_as(static_cast<double*>(out));
    }
  });
}

}  // namespace

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes) {
  if (bytes == 0) return;
  run_ranges(
      threads, static_cast<int64_t>(bytes), kWorkPerCopiedByte,
      [&](int64_t start, int64_t end) { std::memcpy(to + start, from + start, end - start); });
}

void fill_uniform(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter) {
  fill(threads, dtype, out, count, key, counter,
       []<class T>(T& value, uint64_t bits) { value = ir::philox::uniform<T>(bits); });
}

// Box and Muller's transform, on the high and low 32 bits of one draw.
void fill_normal(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter) {
  fill(threads, dtype, out, count, key, counter, []<class T>(T& value, uint64_t bits) {
    const T unit = (static_cast<T>(bits >> 32) + T(0.5)) * T(0x1p-32);
    const T angle = static_cast<T>(bits & 0xffffffff) * T(0x1p-31 * std::numbers::pi);
    value = std::sqrt(-2 * std::log(unit)) * std::cos(angle);
  });
}

}  // namespace tarry::cpu
