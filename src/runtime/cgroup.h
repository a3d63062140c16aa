// The limits that control groups of version 1 or 2 put on this process, as in a container. The
// system's own calls do not show them: it maps memory past the limit, and then kills the process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace tarry::runtime {

class Cgroup {
 public:
  struct Memory {
    int64_t limit;
    int64_t available;  // counting the page cache, which the system can drop
  };

  static const Cgroup& of_this_process();

  // Reads `proc` and `sys` under `root`.
  explicit Cgroup(const std::filesystem::path& root);

  // These two give the tightest limit of the group and its ancestors, if there is one.
  std::optional<Memory> memory() const;
  std::optional<int> cores() const { return cores_; }

 private:
  std::vector<std::filesystem::path> memory_groups_;  // those that had a limit at first
  std::optional<int> cores_;
};

}  // namespace tarry::runtime
