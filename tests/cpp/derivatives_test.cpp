#include "runtime/derivatives.h"

#include <gtest/gtest.h>

#include "runtime/pool.h"

namespace tarry::runtime {
namespace {

BufferRef ask(const BufferRef& source, int times, size_t bytes = 8, int64_t key = 0) {
  BufferRef copy;
  for (int i = 0; i < times; ++i) copy = Derivatives::of(*source)->find({key}, bytes, [](auto) {});
  return copy;
}

TEST(Derivatives, AreMadeOnceAndOnlyWhenAskedForAgain) {
  const BufferRef source = allocate(8);
  EXPECT_FALSE(ask(source, Derivatives::kRequests - 1));
  const BufferRef copy = ask(source, 1);
  EXPECT_TRUE(copy);
  EXPECT_EQ(ask(source, 1), copy);
  EXPECT_FALSE(ask(source, 1, 8, 1));
}

TEST(Derivatives, GoWhenTheSourceMayChange) {
  BufferRef source = allocate(8);
  ask(source, Derivatives::kRequests);
  BufferRef twin = source;
  make_exclusive(twin);
  EXPECT_FALSE(ask(twin, 1));
  EXPECT_TRUE(ask(source, 1));
  make_exclusive(source);
  EXPECT_FALSE(ask(source, 1));
}

TEST(Derivatives, ShareOneBudget) {
  constexpr size_t kMoreThanHalf = Derivatives::kMaxBytes / 2 + 1;
  BufferRef first = allocate(8);
  const BufferRef second = allocate(8);
  EXPECT_TRUE(ask(first, Derivatives::kRequests, kMoreThanHalf));
  EXPECT_FALSE(ask(second, Derivatives::kRequests, kMoreThanHalf));
  first.reset();
  EXPECT_TRUE(ask(second, 1, kMoreThanHalf));
}

TEST(Derivatives, GoWhenMemoryIsWanted) {
  const BufferRef source = allocate(8);
  const std::weak_ptr<Buffer> trimmed = ask(source, Derivatives::kRequests);
  EXPECT_FALSE(trimmed.expired());
  pool::trim();
  EXPECT_TRUE(trimmed.expired());
  const std::weak_ptr<Buffer> given_up = ask(source, Derivatives::kRequests);
  EXPECT_THROW(allocate(size_t{1} << 60), OutOfMemory);
  EXPECT_TRUE(given_up.expired());
}

}  // namespace
}  // namespace tarry::runtime
