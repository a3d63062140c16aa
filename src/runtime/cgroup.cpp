#include "runtime/cgroup.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>

namespace tarry::runtime {
namespace {

namespace fs = std::filesystem;

// Version 1 writes "no limit" as a number near the largest.
constexpr int64_t kNoLimit = int64_t{1} << 62;

// The leading numbers. A file that is missing or says "max" has none.
std::vector<int64_t> numbers_in(const fs::path& file) {
  std::ifstream stream(file);
  return {std::istream_iterator<int64_t>(stream), {}};
}

std::optional<int64_t> number_in(const fs::path& group, const char* in_v2, const char* in_v1) {
  for (const char* name : {in_v2, in_v1}) {
    if (const auto numbers = numbers_in(group / name); !numbers.empty()) return numbers[0];
  }
  return {};
}

std::optional<int64_t> memory_limit(const fs::path& group) {
  const auto limit = number_in(group, "memory.max", "memory.limit_in_bytes");
  return limit < kNoLimit ? limit : std::nullopt;
}

// Version 1 counts the descendants' pages only in the lines that start with "total_".
int64_t page_cache(const fs::path& group) {
  std::ifstream stream(group / "memory.stat");
  int64_t own = 0;
  int64_t total = 0;
  std::string name;
  for (int64_t bytes = 0; stream >> name >> bytes;) {
    if (name == "active_file" || name == "inactive_file") own += bytes;
    if (name == "total_active_file" || name == "total_inactive_file") total += bytes;
  }
  return std::max(own, total);
}

std::optional<int> core_limit(const fs::path& group) {
  std::vector<int64_t> numbers = numbers_in(group / "cpu.max");  // a quota, and its period
  for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"})
    std::ranges::copy(numbers_in(group / name), std::back_inserter(numbers));
  if (numbers.size() < 2 || numbers[0] <= 0 || numbers[1] <= 0) return {};
  return static_cast<int>((numbers[0] + numbers[1] - 1) / numbers[1]);
}

// The folders of the process's group for `controller`, and of its ancestors. A container's mount
// often starts at its own group, and some of these then do not exist.
std::vector<fs::path> groups_of(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && (',' + controllers + ',').find(',' + controller + ',') == std::string::npos)
      continue;
    groups.push_back(root / "sys/fs/cgroup" / (is_v2 ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path())
      groups.push_back(groups.back() / part);
  }
  return groups;
}

}  // namespace

const Cgroup& Cgroup::of_this_process() {
  static const auto* const group = new Cgroup("/");
  return *group;
}

Cgroup::Cgroup(const fs::path& root) : memory_groups_(groups_of(root, "memory")) {
  std::erase_if(memory_groups_, [](const fs::path& group) { return !memory_limit(group); });
  for (const fs::path& group : groups_of(root, "cpu")) {
    if (const auto cores = core_limit(group)) cores_ = std::min(*cores, cores_.value_or(*cores));
  }
}

std::optional<Cgroup::Memory> Cgroup::memory() const {
  std::optional<Memory> tightest;
  for (const fs::path& group : memory_groups_) {
    const std::optional<int64_t> limit = memory_limit(group);
    if (!limit) continue;
    const int64_t used = number_in(group, "memory.current", "memory.usage_in_bytes").value_or(0);
    const int64_t available = std::clamp<int64_t>(*limit - used + page_cache(group), 0, *limit);
    const Memory other = tightest.value_or(Memory{*limit, available});
    tightest = {std::min(*limit, other.limit), std::min(available, other.available)};
  }
  return tightest;
}

}  // namespace tarry::runtime
