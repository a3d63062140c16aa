#include "runtime/disk_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "ir/text.h"

namespace tarry::runtime {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void SetUp() override { cache_.configure({folder_, "1", false, kBound}); }
  void TearDown() override { fs::remove_all(folder_); }

  static constexpr int64_t kBound = 64'000;
  fs::path folder_ = fs::temp_directory_path() / concat("tarry-disk-cache-test-", getpid());
  DiskCache cache_;
};

TEST_F(DiskCacheTest, AnotherVersionIsAMiss) {
  cache_.store("key", "value");
  EXPECT_EQ(cache_.load("key"), "value");
  cache_.configure({folder_, "2"});
  EXPECT_EQ(cache_.load("key"), std::nullopt);
}

TEST_F(DiskCacheTest, AFileThatOthersCouldWriteIsAMiss) {
  cache_.store("key", "value");
  fs::permissions(fs::directory_iterator(folder_)->path(), fs::perms::others_write,
                  fs::perm_options::add);
  EXPECT_EQ(cache_.load("key"), std::nullopt);
}

TEST_F(DiskCacheTest, ItStaysWithinItsBoundAndRemovesOnlyItsOwn) {
  cache_.store("first", "value");
  std::ofstream(folder_ / "notes.txt") << "mine";
  for (int i = 0; i < 300; ++i) cache_.store(concat(i), std::string(1000, 'x'));
  uintmax_t total = 0;
  for (const auto& entry : fs::directory_iterator(folder_)) total += entry.file_size();
  EXPECT_LE(total, kBound + 4);
  EXPECT_GT(total, kBound / 2);
  EXPECT_TRUE(fs::exists(folder_ / "notes.txt"));
}

TEST_F(DiskCacheTest, ReadOnlyWritesNothing) {
  cache_.configure({folder_, "1", true});
  cache_.store("key", "value");
  EXPECT_FALSE(fs::exists(folder_));
}

}  // namespace
}  // namespace tarry::runtime
