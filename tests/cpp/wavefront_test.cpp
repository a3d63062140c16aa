#include "cpu/steps/wavefront.h"

#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <random>

#include "threads.h"

namespace tarry::cpu {
namespace {

// Addresses count each number as a page, so that these arrays outgrow any cache.
constexpr int64_t kBytes = 4096;
constexpr int64_t kLength = 6000;

// Row `r` writes `width` numbers from `to + r * width`, each made of two from `from` on.
struct Smear {
  int64_t from;
  int64_t to;
  int64_t width;
  int64_t reach;
  int64_t rows;
  int64_t unit;

  void run(std::vector<uint64_t>& memory, int64_t start, int64_t end) const {
    for (int64_t i = start * width; i < end * width; ++i)
      memory[to + i] = 3 * memory[from + i] + memory[from + i + reach] + 1;
  }
};

std::vector<Smear> random_smears(std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  std::vector<Smear> smears;
  for (int64_t array = 0, left = 2 + below(8); left > 0; --left) {
    const int64_t next = (array + 1 + below(2)) % 3;
    const int64_t slack = below(8) == 0 ? 1000 : 4;
    const int64_t width = 1 + below(3);
    smears.push_back({array * kLength + below(slack), next * kLength + below(slack), width,
                      below(slack), (kLength - 2 * slack) / width, 1 + below(2)});
    array = next;
  }
  return smears;
}

// `make sanitize` runs this under TSan.
TEST(ExecutorWavefronts, RandomLoopsGiveWhatTheyDoOneByOne) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::atomic<int> bands = 0;
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<uint64_t> want(3 * kLength);
    std::iota(want.begin(), want.end(), 0);
    std::vector<uint64_t> got = want;
    std::vector<RowLoop> loops;
    for (const Smear& s : random_smears(random)) {
      s.run(want, 0, s.rows);
      const int64_t stride = s.width * kBytes;
      loops.push_back({s.rows,
                       s.unit,
                       {{s.from * kBytes, stride + s.reach * kBytes, stride, false},
                        {s.to * kBytes, stride, stride, true}},
                       [&, s](int64_t start, int64_t end) {
                         EXPECT_EQ(start % s.unit, 0);
                         s.run(got, start, end);
                         ++bands;
                       },
                       [&, s] { s.run(got, 0, s.rows); }});
    }
    run_wavefronts(TestThreads(1 + trial % 4), loops);
    ASSERT_EQ(got, want) << "in trial " << trial;
  }
  EXPECT_GT(bands, 1000);
}

}  // namespace
}  // namespace tarry::cpu
