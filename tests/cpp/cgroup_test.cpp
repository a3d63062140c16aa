#include "runtime/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "ir/text.h"

namespace tarry::runtime {
namespace {

class CgroupTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }

  std::pair<int64_t, int64_t> limit_and_available() const {
    const Cgroup::Memory memory = Cgroup(root).memory().value_or(Cgroup::Memory{-1, -1});
    return {memory.limit, memory.available};
  }

  const std::filesystem::path root =
      std::filesystem::temp_directory_path() / concat("tarry-cgroup-", getpid());
};

TEST_F(CgroupTest, TakesTheTightestOfItsAncestorsInVersion2) {
  write("proc/self/cgroup", "0::/pod/container");
  write("sys/fs/cgroup/pod/memory.max", "1000");
  write("sys/fs/cgroup/pod/memory.current", "950");
  write("sys/fs/cgroup/pod/memory.stat", "anon 800\nactive_file 100\ninactive_file 50");
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  write("sys/fs/cgroup/pod/container/memory.max", "600");
  write("sys/fs/cgroup/pod/container/memory.current", "100");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  EXPECT_EQ(limit_and_available(), (std::pair<int64_t, int64_t>(600, 200)));
  EXPECT_EQ(Cgroup(root).cores(), 3);
}

TEST_F(CgroupTest, FindsAVersion1GroupThatIsMountedAsTheRoot) {
  write("proc/self/cgroup", "5:cpuset:/docker/a\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "700");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 10\ntotal_inactive_file 40");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(limit_and_available(), (std::pair<int64_t, int64_t>(1000, 340)));
  EXPECT_EQ(Cgroup(root).cores(), 1);
}

TEST_F(CgroupTest, MayHaveNoLimits) {
  EXPECT_FALSE(Cgroup(root).memory());
  write("proc/self/cgroup", "4:memory:/\n3:cpu:/\n0::/");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/memory.max", "max");
  EXPECT_FALSE(Cgroup(root).memory());
  EXPECT_FALSE(Cgroup(root).cores());
}

}  // namespace
}  // namespace tarry::runtime
