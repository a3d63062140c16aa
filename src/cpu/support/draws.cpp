#include "cpu/support/draws.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "cpu/support/parallel.h"
#include "cpu/support/wide_vectors.h"
#include "ir/philox.h"

namespace tarry::cpu {
namespace {

using ir::DType;

// In vector instructions.
constexpr double kWorkPerDraw = 10;
constexpr int64_t kBatch = 256;
// A permutation is sorted in buckets of about two to this many draws, which fit L1.
constexpr int kBucketBits = 11;

// Consecutive draws, as their high and low halves.
struct Batch {
  // Each round goes through the whole batch, so that its vectors do not wait for one another.
  Batch(uint32_t key, uint64_t counter, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      high[i] = static_cast<uint32_t>(counter + i);
      low[i] = static_cast<uint32_t>((counter + i) >> 32);
    }
    for (int round = 0; round < ir::philox::kRounds; ++round, key += ir::philox::kKeyStep) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t left = high[i];
        high[i] =
            static_cast<uint32_t>(uint64_t{left} * ir::philox::kMultiplier >> 32) ^ key ^ low[i];
        low[i] = left * ir::philox::kMultiplier;
      }
    }
  }

  uint64_t bits(int64_t i) const { return uint64_t{high[i]} << 32 | low[i]; }

  std::array<uint32_t, kBatch> high;
  std::array<uint32_t, kBatch> low;
};

// Gives `use` each batch of a range of the draws, with its first position and its length.
template <class Use>
void for_batches(int64_t key, int64_t counter, int64_t start, int64_t end, const Use& use) {
  with_wide_vectors([&] {
    for (int64_t first = start; first < end; first += kBatch) {
      const int64_t count = std::min(kBatch, end - first);
      use(Batch(key, static_cast<uint64_t>(counter) + first, count), first, count);
    }
  });
}

template <class T, class Draw>
void fill(const Threads& threads, void* out, int64_t total, int64_t key, int64_t counter,
          const Draw& draw) {
  run_ranges(threads, total, kWorkPerDraw, [&](int64_t start, int64_t end) {
    for_batches(key, counter, start, end, [&](const Batch& batch, int64_t first, int64_t count) {
      T* const values = static_cast<T*>(out) + first;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) values[i] = draw(batch.high[i], batch.low[i]);
    });
  });
}

// These two take only the arguments that occur here, and unlike the C library's they vectorise.

// With x = 2^e m and m near 1, it is e log 2 + 2 atanh((m - 1) / (m + 1)).
float logarithm(float x) {
  constexpr auto kRootOfHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t e = (std::bit_cast<int32_t>(x) - kRootOfHalf) >> 23;
  const auto m = std::bit_cast<float>(std::bit_cast<int32_t>(x) - (e << 23));
  const float s = (m - 1) / (m + 1);
  const float z = s * s;
  const float series = 2 + z * (2.F / 3 + z * (2.F / 5 + z * (2.F / 7 + z * (2.F / 9))));
  return static_cast<float>(e) * std::numbers::ln2_v<float> + s * series;
}

// A whole turn is 2^32. It is the sine of what the angle lacks to a right one.
float cosine(uint32_t angle) {
  const auto lack = static_cast<int32_t>((1U << 30) - std::min(angle, 0U - angle));
  const float x = static_cast<float>(lack) * (0x1p-31F * std::numbers::pi_v<float>);
  const float z = x * x;
  const float tail = 1.F / 362880 - z * (1.F / 39916800 - z * (1.F / 6227020800));
  return x - x * z * (1.F / 6 - z * (1.F / 120 - z * (1.F / 5040 - z * tail)));
}

// Sorts numbers whose `bits` from `shift` up are uniform, and whose higher ones are equal.
template <class Less>
void sort_bucket(std::span<uint64_t> bucket, int shift, int bits, const Less& less) {
  thread_local std::vector<uint64_t> spare;
  const std::vector<uint64_t>& given = spare;
  spare.assign(bucket.begin(), bucket.end());
  std::array<uint32_t, (size_t{2} << kBucketBits) + 1> starts{};
  const auto digit = [shift, mask = (uint64_t{1} << bits) - 1](uint64_t x) {
    return x >> shift & mask;
  };
  for (const uint64_t x : given) ++starts[digit(x) + 1];
  std::partial_sum(starts.begin(), starts.begin() + (1 << bits), starts.begin());
  for (const uint64_t x : given) bucket[starts[digit(x)]++] = x;
  for (size_t i = 1; i < bucket.size(); ++i) {
    for (size_t j = i; j > 0 && less(bucket[j], bucket[j - 1]); --j)
      std::swap(bucket[j], bucket[j - 1]);
  }
}

}  // namespace

void fill_uniform(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter) {
  if (dtype == DType::F32) {
    return fill<float>(threads, out, count, key, counter, [](uint32_t high, uint32_t) {
      return static_cast<float>(static_cast<int32_t>(high >> 8)) * 0x1p-24F;
    });
  }
  fill<double>(threads, out, count, key, counter, [](uint64_t high, uint32_t low) {
    return ir::philox::uniform<double>(high << 32 | low);
  });
}

// Box and Muller's transform, on the two halves of one draw.
void fill_normal(const Threads& threads, DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter) {
  if (dtype == DType::F32) {
    return fill<float>(threads, out, count, key, counter, [](uint32_t high, uint32_t low) {
      return std::sqrt(-2 * logarithm((static_cast<float>(high) + 0.5F) * 0x1p-32F)) * cosine(low);
    });
  }
  fill<double>(threads, out, count, key, counter, [](double high, double low) {
    return std::sqrt(-2 * std::log((high + 0.5) * 0x1p-32)) *
           std::cos(low * (0x1p-31 * std::numbers::pi));
  });
}

// Each draw's position takes the place of its last bits. The draws are dealt into buckets by their
// first bits, each thread taking a range of them, and then each bucket is sorted.
void fill_permutation(const Threads& threads, std::span<int64_t> out, int64_t key,
                      int64_t counter) {
  constexpr int kUnusedBits = 11;  // of a draw, by a double
  const int64_t total = std::ssize(out);
  const auto size_bits = static_cast<int>(std::bit_width(out.size()));
  const int first_bits = std::max(size_bits - kBucketBits, 1);
  const int64_t buckets = int64_t{1} << first_bits;
  const uint64_t position_mask = (uint64_t{1} << std::max(size_bits, kUnusedBits)) - 1;
  const int64_t team = team_for(threads, total * static_cast<int64_t>(kWorkPerDraw));
  const std::span sorted(reinterpret_cast<uint64_t*>(out.data()), out.size());

  // By thread and then bucket: first a count, and then where the next draw goes.
  std::vector<int64_t> places(team * buckets);
  const auto for_draws = [&](const auto& use) {
    run_tasks(threads, team, team, [&](int64_t t) {
      int64_t* const own = &places[t * buckets];
      for_batches(key, counter, total * t / team, total * (t + 1) / team,
                  [&](const Batch& batch, int64_t first, int64_t count) {
                    for (int64_t i = 0; i < count; ++i)
                      use(own[batch.bits(i) >> (64 - first_bits)], batch.bits(i), first + i);
                  });
    });
  };
  for_draws([](int64_t& count, uint64_t, int64_t) { ++count; });
  int64_t next = 0;
  for (int64_t b = 0; b < buckets; ++b) {
    for (int64_t t = 0; t < team; ++t) next += std::exchange(places[t * buckets + b], next);
  }
  for_draws([&](int64_t& place, uint64_t bits, int64_t i) {
    sorted[place++] = (bits & ~position_mask) | i;
  });

  const auto less = [&](uint64_t a, uint64_t b) {
    if ((a ^ b) > position_mask) return a < b;
    const auto whole = [&](uint64_t x) {
      return std::pair(ir::philox::bits(key, counter + (x & position_mask)) >> kUnusedBits, x);
    };
    return whole(a) < whole(b);
  };
  const int64_t* const ends = &places[(team - 1) * buckets];
  const int bits = std::min(size_bits, kBucketBits + 1);
  run_tasks(threads, team, buckets, [&](int64_t b) {
    const int64_t start = b == 0 ? 0 : ends[b - 1];
    const std::span bucket = sorted.subspan(start, ends[b] - start);
    sort_bucket(bucket, 64 - first_bits - bits, bits, less);
    for (uint64_t& x : bucket) x &= position_mask;
  });
}

}  // namespace tarry::cpu
