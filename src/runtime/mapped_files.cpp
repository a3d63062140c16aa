#include "runtime/mapped_files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace tarry::runtime {
namespace {

// A page of a private mapping that has been written lacks this bit, and releasing it would lose the
// write.
bool is_file_page(uint64_t pagemap_entry) { return (pagemap_entry >> 61 & 1) != 0; }

// Empty if the system will not say.
std::vector<uint64_t> pagemap_of(size_t first_page, size_t pages) {
  std::vector<uint64_t> entries(pages);
  const size_t size = pages * sizeof(uint64_t);
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  if (std::cmp_not_equal(
          pread(file, entries.data(), size, static_cast<off_t>(first_page * sizeof(uint64_t))),
          size))
    entries.clear();
  close(file);
  return entries;
}

}  // namespace

void release_file_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<uintptr_t>(bytes.data());
  const size_t first = (address + page - 1) / page;
  const size_t end = (address + bytes.size()) / page;
  if (end <= first || std::ranges::none_of(pagemap_of(first, 1), is_file_page)) return;
  auto* const start = const_cast<std::byte*>(bytes.data()) + (first * page - address);
  const std::vector<uint64_t> entries = pagemap_of(first, end - first);
  for (auto run = entries.begin(); run != entries.end();) {
    const auto stop = std::find_if_not(run, entries.end(), is_file_page);
    madvise(start + (run - entries.begin()) * page, (stop - run) * page, MADV_DONTNEED);
    run = std::find_if(stop, entries.end(), is_file_page);
  }
}

}  // namespace tarry::runtime
