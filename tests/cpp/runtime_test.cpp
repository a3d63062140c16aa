#include <gtest/gtest.h>

#include "ir/philox.h"
#include "runtime/buffer.h"
#include "runtime/free_list.h"
#include "runtime/lru.h"
#include "runtime/metrics.h"
#include "runtime/pool.h"

namespace tarry::runtime {
namespace {

TEST(FreeList, TakesTheBestFitAndMergesNeighbours) {
  FreeList free;
  free.give(0, 100);
  free.give(200, 30);
  EXPECT_EQ(free.take(20), 200);
  EXPECT_EQ(free.take(101), std::nullopt);
  free.give(100, 120);
  EXPECT_TRUE(free.has(0, 230));
}

TEST(Pool, ReusesAndTrims) {
  pool::trim();
  const size_t held = pool::reserved_bytes();  // by the workspaces of earlier tests
  const std::byte* first = allocate(1 << 20)->data();
  EXPECT_EQ(allocate(1 << 20)->data(), first);
  pool::trim();
  EXPECT_EQ(pool::reserved_bytes(), held);
}

TEST(Pool, StaysBoundedWhileRequestsGrow) {
  for (size_t megabytes = 100; megabytes < 1000; megabytes += 50) allocate(megabytes << 20);
  EXPECT_LT(pool::reserved_bytes(), size_t{1400} << 20);
}

TEST(Pool, ThrowsWhenOutOfMemory) { EXPECT_THROW(allocate(size_t{1} << 60), OutOfMemory); }

TEST(Buffer, IsCopiedOnlyIfShared) {
  BufferRef mine = allocate(1);
  *mine->data() = std::byte{7};
  const Buffer* original = mine.get();
  make_exclusive(mine);
  EXPECT_EQ(mine.get(), original);
  const BufferRef theirs = mine;
  make_exclusive(mine);
  EXPECT_NE(mine, theirs);
  EXPECT_EQ(*mine->data(), std::byte{7});
}

TEST(Lru, ForgetsTheLeastRecentlyUsed) {
  Lru<int, int> cache(3);
  for (int key : {1, 2, 3}) cache.insert(key, key);
  cache.find(1);
  cache.insert(4, 4, 2);
  EXPECT_EQ(cache.size(), 2);
  EXPECT_NE(cache.find(1), nullptr);
}

TEST(Metrics, CountEverySampleAndKeepTheLatest) {
  Metric metric;
  for (int i = 0; i < 2000; ++i) metric.add(i);
  EXPECT_EQ(metric.data().count, 2000);
  EXPECT_EQ(metric.data().samples.size(), Metric::kKeptSamples);
  EXPECT_EQ(metric.data().samples.back().second, 1999);
}

// The known-answer vectors of the generator's authors.
TEST(Philox, MatchesRandom123) {
  EXPECT_EQ(ir::philox::bits(0, 0), 0xff1dae596cd10df2);
  EXPECT_EQ(ir::philox::bits(0xffffffff, ~uint64_t{0}), 0x2c3f628bab4fd7ad);
}

}  // namespace
}  // namespace tarry::runtime
