#include "runtime/topology.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <string>

#include "runtime/cgroup.h"

namespace tarry::runtime {

const Topology& Topology::of_this_process() {
  static const Topology topology = [] {
    cpu_set_t allowed;
    const bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!is_known || CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    }
    return Topology("/", cpus, Cgroup::of_this_process().cores().value_or(CPU_SETSIZE));
  }();
  return topology;
}

Topology::Topology(const std::filesystem::path& root, std::span<const int> cpus, int quota)
    : places_(std::ranges::max(cpus) + 1), cpus_(std::min(static_cast<int>(cpus.size()), quota)) {
  std::set<int> cores;
  for (const int cpu : cpus) {
    const auto folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
    // A core is known by the first CPU in the list of its hyper-threads.
    Place& place = places_[cpu] = {cpu};
    std::ifstream(folder / "topology/thread_siblings_list") >> place.core;
    cores.insert(place.core);
    std::error_code is_missing;
    for (const auto& entry : std::filesystem::directory_iterator(folder, is_missing)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) place.node = std::stoi(name.substr(4));
    }
  }
  cores_ = std::min(static_cast<int>(cores.size()), quota);
}

std::vector<int> Topology::order(std::span<const int> cpus) const {
  const auto place_of = [&](int cpu) {
    return cpu >= 0 && cpu < std::ssize(places_) ? places_[cpu] : Place();
  };
  std::set<int> taken;
  std::vector<std::tuple<bool, bool, int>> ranks;
  for (const int cpu : cpus) {
    const Place place = place_of(cpu);
    const bool shares_core = place.core >= 0 && !taken.insert(place.core).second;
    ranks.emplace_back(shares_core, place.node != place_of(cpus[0]).node, place.node);
  }
  std::vector<int> threads(cpus.size());
  std::iota(threads.begin(), threads.end(), 0);
  std::ranges::stable_sort(threads, {}, [&](int thread) { return ranks[thread]; });
  return threads;
}

}  // namespace tarry::runtime
