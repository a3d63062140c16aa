#include "runtime/processor.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "cpu/support/targets.h"
#include "ir/text.h"

namespace tarry::runtime {
namespace {

TEST(Processor, ReadsTheSizeOfL2FromLinux) {
  const auto root = std::filesystem::temp_directory_path() / concat("tarry-caches-", getpid());
  EXPECT_EQ(listed_l2_cache_bytes(root), 0);
  const auto list = [&](int index, int level, std::string_view size) {
    const auto folder = root / concat("sys/devices/system/cpu/cpu0/cache/index", index);
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "level") << level << '\n';
    if (!size.empty()) std::ofstream(folder / "size") << size << '\n';
  };
  list(0, 1, "64K");
  list(1, 1, "64K");
  list(2, 2, "");
  list(3, 3, "32768K");
  EXPECT_EQ(listed_l2_cache_bytes(root), 0);
  list(2, 2, "2048K");
  EXPECT_EQ(listed_l2_cache_bytes(root), 2 << 20);
  std::filesystem::remove_all(root);
}

TEST(Processor, RunsTheTargetsOfOneArchitecture) {
  EXPECT_TRUE(cpu::host_target().runs_here());
  EXPECT_NE(cpu::find_target("x86-64")->runs_here(), cpu::find_target("aarch64")->runs_here());
}

}  // namespace
}  // namespace tarry::runtime
