#include "runtime/packed_weights.h"

#include <gtest/gtest.h>

#include <new>
#include <thread>

#include "runtime/pool.h"

namespace tarry::runtime {
namespace {

// `pack` writes the copy.
BufferRef find(const BufferRef& source, int64_t key, size_t bytes,
               const std::function<void(std::byte*)>& pack) {
  const auto make = [&] {
    BufferRef copy = allocate(bytes);
    pack(copy->data());
    return copy;
  };
  return source->packed_weights()->find({{key}, bytes}, make).copy;
}

BufferRef ask(const BufferRef& source, int times, size_t bytes = 8, int64_t key = 0) {
  BufferRef copy;
  for (int i = 0; i < times; ++i) copy = find(source, key, bytes, [](auto) {});
  return copy;
}

TEST(PackedWeights, AreMadeOnceAndOnlyWhenAskedForAgain) {
  const BufferRef source = allocate(8);
  EXPECT_FALSE(ask(source, PackedWeights::kRequestsBeforePacking - 1));
  const BufferRef copy = ask(source, 1);
  EXPECT_TRUE(copy);
  EXPECT_EQ(ask(source, 1), copy);
  EXPECT_FALSE(ask(source, 1, 8, 1));
}

TEST(PackedWeights, GoWhenTheSourceMayChange) {
  BufferRef source = allocate(8);
  ask(source, PackedWeights::kRequestsBeforePacking);
  BufferRef twin = source;
  make_exclusive(twin);
  EXPECT_FALSE(ask(twin, 1));
  EXPECT_TRUE(ask(source, 1));
  make_exclusive(source);
  EXPECT_FALSE(ask(source, 1));
}

TEST(PackedWeights, ShareOneBudget) {
  constexpr size_t kMoreThanHalf = PackedWeights::kMaxBytes / 2 + 1;
  BufferRef first = allocate(8);
  const BufferRef second = allocate(8);
  EXPECT_TRUE(ask(first, PackedWeights::kRequestsBeforePacking, kMoreThanHalf));
  EXPECT_FALSE(ask(second, PackedWeights::kRequestsBeforePacking, kMoreThanHalf));
  first.reset();
  EXPECT_TRUE(ask(second, 1, kMoreThanHalf));
}

TEST(PackedWeights, GoWhenMemoryIsWanted) {
  const BufferRef source = allocate(8);
  const std::weak_ptr<Buffer> trimmed = ask(source, PackedWeights::kRequestsBeforePacking);
  EXPECT_FALSE(trimmed.expired());
  pool::trim();
  EXPECT_TRUE(trimmed.expired());
  const std::weak_ptr<Buffer> given_up = ask(source, PackedWeights::kRequestsBeforePacking);
  EXPECT_THROW(allocate(size_t{1} << 60), OutOfMemory);
  EXPECT_TRUE(given_up.expired());
}

TEST(PackedWeights, AreTriedAgainAfterPackingFails) {
  const BufferRef source = allocate(8);
  ask(source, PackedWeights::kRequestsBeforePacking - 1);
  EXPECT_THROW(find(source, 0, 8, [](auto) { throw std::bad_alloc(); }), std::bad_alloc);
  EXPECT_TRUE(ask(source, 1));
}

// `make sanitize` runs this under TSan. Each thread reads a shared buffer's copy, then writes to
// its own reference, while others give up every copy.
TEST(ExecutorPackedWeights, MatchTheirSourceOnEveryThread) {
  const auto check = [](const BufferRef& source) {
    for (int i = 0; i < 2 * PackedWeights::kRequestsBeforePacking; ++i) {
      const BufferRef copy = find(source, 0, 1, [&](std::byte* to) { *to = *source->data(); });
      EXPECT_TRUE(!copy || *copy->data() == *source->data());
    }
  };
  for (int round = 0; round < 50; ++round) {
    BufferRef shared = allocate(1);
    *shared->data() = std::byte{0};
    std::vector<std::jthread> threads;
    for (int t = 1; t <= 4; ++t) {
      threads.emplace_back([&check, t, mine = shared]() mutable {
        check(mine);
        if (t == 1) PackedWeights::clear_all();
        make_exclusive(mine);
        *mine->data() = static_cast<std::byte>(t);
        check(mine);
      });
    }
    shared.reset();
  }
}

}  // namespace
}  // namespace tarry::runtime
