#include "runtime/topology.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "ir/text.h"

namespace tarry::runtime {
namespace {

// Two nodes of two cores. CPUs i and i + 4 are the hyper-threads of core i.
TEST(Topology, PrefersFreeCoresAndThenTheCallersNode) {
  const auto root = std::filesystem::temp_directory_path() / concat("tarry-topology-", getpid());
  const std::vector cpus{0, 1, 2, 3, 4, 5, 6, 7};
  for (const int cpu : cpus) {
    const auto folder = root / concat("sys/devices/system/cpu/cpu", cpu);
    std::filesystem::create_directories(folder / "topology");
    std::filesystem::create_directories(folder / concat("node", cpu % 4 / 2));
    std::ofstream(folder / "topology/thread_siblings_list")
        << cpu % 4 << ',' << cpu % 4 + 4 << '\n';
  }
  const Topology machine(root, cpus, 100);
  const Topology limited(root, cpus, 3);
  std::filesystem::remove_all(root);
  EXPECT_EQ(std::pair(machine.cpus(), machine.cores()), std::pair(8, 4));
  EXPECT_EQ(std::pair(limited.cpus(), limited.cores()), std::pair(3, 3));
  EXPECT_EQ(machine.order(std::vector{2, 0, 6, 1, 3, 4}), (std::vector{0, 4, 1, 3, 2, 5}));
  EXPECT_EQ(machine.order(std::vector{0, -1, -1}), (std::vector{0, 1, 2}));
  EXPECT_EQ(Topology(root, cpus, 100).cores(), 8);
}

}  // namespace
}  // namespace tarry::runtime
