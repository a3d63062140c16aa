#include "ir/strided.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace tarry::ir {
namespace {

Dims positions(const Strided& view) {
  Dims all{view.offset};
  for (size_t d = 0; d < view.shape.size(); ++d) {
    Dims next;
    for (int64_t start : all) {
      for (int64_t i = 0; i < view.shape[d]; ++i) next.push_back(start + i * view.strides[d]);
    }
    all = next;
  }
  return all;
}

class StridedTest : public testing::Test {
 protected:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  Strided random_view(int64_t longest_stride) {
    Strided view{.offset = below(4)};
    for (int64_t rank = below(4); rank > 0; --rank) {
      view.shape.push_back(1 + below(4));
      view.strides.push_back(below(longest_stride + 1));
    }
    return view;
  }

  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): to be repeatable
};

TEST_F(StridedTest, CoalescingKeepsThePositions) {
  for (int i = 0; i < 20000; ++i) {
    const Strided view = random_view(8);
    ASSERT_EQ(positions(coalesce(view)), positions(view));
  }
}

TEST_F(StridedTest, ACompositionDoesBothViews) {
  int affine = 0;
  for (int i = 0; i < 200000; ++i) {
    const Strided inner = random_view(20);
    const Strided outer = random_view(6);
    if (outer.offset + outer.span() > product(inner.shape)) continue;
    const Composition both = compose(outer, inner);
    if (both.outcome != Composition::Affine) continue;
    ++affine;
    ASSERT_EQ(positions(both.result), permuted(positions(inner), positions(outer)));
  }
  EXPECT_GT(affine, 10000);
}

TEST_F(StridedTest, FlatteningATransposeAsksForASplit) {
  const Composition both = compose({{12}, {1}}, {{3, 4}, {1, 3}});
  EXPECT_EQ(both.outcome, Composition::NeedsSplit);
  EXPECT_EQ(both.split_size, 4);
}

TEST_F(StridedTest, InjectiveViewsRepeatNothing) {
  for (int i = 0; i < 20000; ++i) {
    const Strided view = random_view(12);
    const Dims all = positions(view);
    ASSERT_TRUE(!view.is_injective() || std::set(all.begin(), all.end()).size() == all.size());
  }
}

TEST_F(StridedTest, NoOverlapIsMissed) {
  for (int i = 0; i < 100000; ++i) {
    const Strided a = random_view(9);
    const Strided b = random_view(9);
    if (may_overlap(a, b)) continue;
    const Dims first = positions(a);
    for (int64_t position : positions(b)) ASSERT_EQ(std::ranges::count(first, position), 0);
  }
  EXPECT_FALSE(may_overlap({{4}, {3}, 0}, {{4}, {3}, 2}));
}

}  // namespace
}  // namespace tarry::ir
