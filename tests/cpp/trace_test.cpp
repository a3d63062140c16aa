#include <gtest/gtest.h>

#include <array>

#include "fake_signature.h"
#include "trace/interpreter.h"
#include "trace/program_cache.h"

namespace tarry::trace {
namespace {

class TraceTest : public testing::Test {
 protected:
  static std::shared_ptr<LazyStorage> zero() {
    auto storage = std::make_shared<LazyStorage>(1);
    storage->future = std::make_shared<FutureBuffer>(runtime::allocate(1));
    *storage->future->buffer->data() = std::byte{0};
    return storage;
  }

  void add(const std::shared_ptr<LazyStorage>& storage, RuntimeScalar n) {
    tape_->append({add_, std::array{storage.get()}, std::array<RuntimeScalar, 2>{0, n},
                   static_cast<Site>(n)});
  }

  GraphKey take_key() {
    GraphKey key(*tape_);
    tape_ = std::make_unique<Tape>();
    return key;
  }

  SignatureRef add_ = std::make_shared<AddByte>();
  std::shared_ptr<LazyStorage> x_ = zero();
  std::shared_ptr<LazyStorage> y_ = zero();
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>();
};

TEST_F(TraceTest, TheKeyHasAliasingButNotIdentityOrScalars) {
  add(x_, 1);
  add(y_, 1);
  const GraphKey first = take_key();
  add(y_, 2);
  add(x_, 3);
  EXPECT_EQ(take_key(), first);
  add(x_, 1);
  add(x_, 1);
  EXPECT_NE(take_key(), first);
}

TEST_F(TraceTest, WorkOnADeadStorageIsNotNeeded) {
  add(x_, 1);
  add(y_, 1);
  x_->alive = false;
  EXPECT_EQ(tape_->needed_entries(tape_->live_results()), (std::vector{false, true}));
}

TEST_F(TraceTest, AFailureStopsLaterUpdates) {
  add(x_, 5);
  add(y_, -1);
  add(x_, 5);
  std::vector values{x_->future->buffer, y_->future->buffer};
  const Outcome outcome =
      interpret({*tape_, tape_->runtime_scalars(), tape_->live_results(), values});
  EXPECT_TRUE(outcome.error);
  EXPECT_EQ(outcome.stopped_at, 1U);
  EXPECT_EQ(*values[0]->data(), std::byte{5});
}

TEST(CachedGraph, PicksTheSmallestCoveringVariant) {
  CachedGraph graph;
  graph.add(std::make_shared<Variant>(Variant{{true, true, false}}));
  graph.add(std::make_shared<Variant>(Variant{{true, false, false}}));
  EXPECT_EQ(graph.covering({true, false, false}), graph.variants[1]);
  EXPECT_EQ(graph.covering({false, true, false}), graph.variants[0]);
  EXPECT_EQ(graph.covering({false, false, true}), nullptr);
}

}  // namespace
}  // namespace tarry::trace
