// Which core and which NUMA node each logical CPU belongs to.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

namespace tarry::runtime {

class Topology {
 public:
  // Of the CPUs that this process may run on, within its control group's quota.
  static const Topology& of_this_process();

  // Reads `sys` under `root`. A CPU that it does not describe is a core of its own, on node 0.
  Topology(const std::filesystem::path& root, std::span<const int> cpus, int quota);

  int cpus() const { return cpus_; }
  int cores() const { return cores_; }  // hyper-threads of one core count once

  // The order in which to call on threads that are on these CPUs, of which -1 is unknown. Thread 0
  // comes first. Threads with a core to themselves come before those that would share one. Within
  // each of those two kinds, thread 0's node comes first, and a node's threads are adjacent.
  std::vector<int> order(std::span<const int> cpus) const;

 private:
  struct Place {
    int core = -1;
    int node = 0;
  };

  std::vector<Place> places_;  // by CPU
  int cpus_;
  int cores_;
};

}  // namespace tarry::runtime
