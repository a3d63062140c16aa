#include "trace/graph_trie.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <string>

#include "fake_signature.h"

namespace tarry::trace {
namespace {

class GraphTrieTest : public testing::Test {
 protected:
  // A letter is an op, told apart by its wiring. Returns whether it was known.
  bool step(GraphTrie::Walk& walk, char letter) {
    const bool known = walk.knows(*op_, letter);
    known ? walk.follow(*op_, letter) : walk.depart({op_, static_cast<uint64_t>(letter)});
    return known;
  }

  GraphTrie::Walk walk(const std::string& letters) {
    GraphTrie::Walk walk(trie_);
    for (char letter : letters) step(walk, letter);
    return walk;
  }

  SignatureRef op_ = std::make_shared<AddByte>();
  GraphTrie trie_;
};

TEST_F(GraphTrieTest, PathsAreCompressed) {
  walk("abcdefgh").commit();
  EXPECT_EQ(trie_.nodes(), 2);
  walk("abcdxyz").commit();
  EXPECT_EQ(trie_.nodes(), 4);
  EXPECT_EQ(walk("abcd").expected().size(), 2);
}

TEST_F(GraphTrieTest, AWalkThatDoesNotCommitLeavesNoTrace) {
  walk("abc").commit();
  walk("abxy");
  EXPECT_EQ(trie_.graphs(), 1);
  EXPECT_EQ(trie_.nodes(), 2);
}

TEST_F(GraphTrieTest, OverlappingWalksAgreeWithASetOfStrings) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): to be repeatable
  std::set<std::string> model;
  std::vector<std::pair<GraphTrie::Walk, std::string>> open(5, {walk(""), ""});
  for (int i = 0; i < 20000; ++i) {
    auto& [current, letters] = open[random() % open.size()];
    if (random() % 6 == 0) {
      ASSERT_EQ(current.knows_end(), model.contains(letters));
      current.commit();
      model.insert(letters);
      ASSERT_EQ(trie_.graphs(), model.size());
      current = walk(letters = "");
    } else {
      letters += random() % 4 == 0 ? 'a' : 'b';
      const auto next = model.lower_bound(letters);
      ASSERT_EQ(step(current, letters.back()), next != model.end() && next->starts_with(letters));
    }
  }
}

TEST_F(GraphTrieTest, WithoutALimitLongHistoriesAreOnlyCounted) {
  const std::string tail(GraphTrie::kMaxOps / 2 - 1, 'z');
  for (const char* head : {"a", "b", "c", "d", "c"}) walk(head + tail).commit();
  EXPECT_EQ(trie_.graphs(), 4);
  EXPECT_EQ(trie_.nodes(), 3);
}

}  // namespace
}  // namespace tarry::trace
