#include "ir/small_vector.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

namespace tarry::ir {
namespace {

using Small = SmallVector<int, 3>;

// Makes the same edit to either kind of vector.
template <class Vector>
void edit(Vector& v, Vector& other, int kind, size_t at, int value) {
  const auto place = v.begin() + static_cast<int>(at % (v.size() + 1));
  switch (kind) {
    case 0: return v.push_back(value);
    case 1: v.insert(place, value); return;
    case 2: v.insert(place, 2, value); return;
    case 3: v.insert(place, other.begin(), other.end()); return;
    case 4: v.erase(place, v.end()); return;
    case 5: v.erase(v.begin(), place); return;
    case 6: return v.resize(at % 8, value);
    case 7: v = other; return;
    case 8: v = Vector(other); return;
    default: std::swap(v, other);
  }
}

TEST(SmallVector, RandomEditsMatchTheStandardVector) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::array<Small, 2> small;
  std::array<std::vector<int>, 2> standard;
  for (int i = 0; i < 5000; ++i) {
    const auto kind = static_cast<int>(random() % 10);
    const size_t at = random();
    edit(small[0], small[1], kind, at, i % 3);
    edit(standard[0], standard[1], kind, at, i % 3);
    ASSERT_EQ(std::vector(small[0].begin(), small[0].end()), standard[0]);
    ASSERT_EQ(small[0] == small[1], standard[0] == standard[1]);
    ASSERT_EQ(small[0] < small[1], standard[0] < standard[1]);
  }
}

TEST(SmallVector, ItsOwnElementsCanBeInserted) {
  Small v{1, 2, 3};
  v.insert(v.begin() + 1, v.begin(), v.end());
  EXPECT_EQ(v, (Small{1, 1, 2, 3, 2, 3}));
  EXPECT_THROW(v.at(6), std::out_of_range);
}

}  // namespace
}  // namespace tarry::ir
