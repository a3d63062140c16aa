#include "runtime/pool.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <unordered_map>
#include <vector>

#include "ir/text.h"
#include "runtime/cgroup.h"
#include "runtime/free_list.h"
#include "runtime/headroom.h"
#include "runtime/packed_weights.h"
#include "runtime/singleton.h"

namespace tarry::runtime::pool {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// Idle segments beyond this are unmapped before another is mapped.
constexpr size_t kIdleBytes = kSegmentBytes;
// A segment for one large request is this fraction larger, so that a slowly growing one still fits.
constexpr size_t kGrowthDivisor = 16;
// The pool never takes the process's last memory, without which not even an error can be reported.
constexpr size_t kLeftForMalloc = size_t{4} << 20;

struct Segment {
  void* mapping;
  size_t start;  // aligned to a huge page
  size_t size;

  // The slack that aligns a segment also keeps its free ranges from merging with a neighbour's.
  size_t mapped_bytes() const { return size + 2 * kHugePage; }

  // The system charges a page to the cgroup only when it is first written.
  size_t untouched_bytes() const {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    std::vector<unsigned char> is_resident(size / page);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (mincore(reinterpret_cast<void*>(start), size, is_resident.data()) != 0) return 0;
    return page * std::ranges::count_if(is_resident, [](int flags) { return (flags & 1) == 0; });
  }
};

// Empty if there is no limit, or if the system can swap instead of killing the process.
std::optional<size_t> available_in_cgroup() {
  const auto memory = Cgroup::of_this_process().memory();
  struct sysinfo system{};
  if (!memory || (sysinfo(&system) == 0 && system.freeswap > 0)) return {};
  return memory->available;
}

struct Pool {
  std::mutex mutex;
  FreeList free;
  std::vector<Segment> segments;
  std::unordered_map<void*, size_t> in_use;

  bool is_idle(const Segment& segment) const { return free.has(segment.start, segment.size); }

  void unmap_idle(size_t keep) {
    std::erase_if(segments, [&](const Segment& segment) {
      if (!is_idle(segment)) return false;
      if (segment.size <= keep) {
        keep -= segment.size;
        return false;
      }
      free.take_ending_at(segment.start + segment.size);
      munmap(segment.mapping, segment.mapped_bytes());
      return true;
    });
  }

  // A program that holds a claim has asked already, and cannot recover from a refusal.
  bool may_grow_by(size_t bytes) const {
    const auto available =
        HeadroomClaim::covers_this_thread() ? std::nullopt : available_in_cgroup();
    if (!available) return true;
    for (const Segment& segment : segments) bytes += segment.untouched_bytes();
    return bytes + kLeftForMalloc <= *available;
  }

  bool add_segment(size_t bytes) {
    if (!may_grow_by(bytes)) return false;
    Segment segment{.size = round_up(bytes, kHugePage)};
    segment.mapping = mmap(nullptr, segment.mapped_bytes(), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (segment.mapping == MAP_FAILED) return false;
    if (!has_headroom(kLeftForMalloc)) {
      munmap(segment.mapping, segment.mapped_bytes());
      return false;
    }
    madvise(segment.mapping, segment.mapped_bytes(), MADV_HUGEPAGE);
    segment.start = round_up(reinterpret_cast<size_t>(segment.mapping), kHugePage);
    segments.push_back(segment);
    free.give(segment.start, segment.size);
    return true;
  }

  // Adds a free range of at least `bytes`, with room to spare if the system has it.
  bool grow(size_t bytes) {
    unmap_idle(kIdleBytes);
    if (add_segment(std::max(kSegmentBytes, bytes + bytes / kGrowthDivisor))) return true;
    unmap_idle(0);
    return add_segment(bytes);
  }
};

Pool& instance() { return singleton<Pool>(); }

void* try_allocate(size_t bytes) {
  Pool& pool = instance();
  const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
  const std::scoped_lock lock(pool.mutex);
  auto start = pool.free.take(size);
  if (!start && pool.grow(size)) start = pool.free.take(size);
  if (!start) return nullptr;
  void* data = reinterpret_cast<void*>(*start);  // NOLINT(performance-no-int-to-ptr)
  pool.in_use.emplace(data, size);
  return data;
}

}  // namespace

void* allocate(size_t bytes) {
  if (void* data = try_allocate(bytes)) return data;
  PackedWeights::clear_all();
  if (void* data = try_allocate(bytes)) return data;
  throw_out_of_memory(concat("It cannot allocate ", bytes, " bytes."));
}

// Reading the limit takes longer than a small program runs.
bool fits_in_cgroup(size_t bytes) {
  std::optional<size_t> available = bytes < kSegmentBytes ? std::nullopt : available_in_cgroup();
  if (!available) return true;
  const std::scoped_lock lock(instance().mutex);
  for (const auto& [start, size] : instance().free.ranges()) *available += size;
  return bytes <= *available;
}

bool release(void* data) {
  Pool& pool = instance();
  const std::scoped_lock lock(pool.mutex);
  const auto block = pool.in_use.find(data);
  if (block == pool.in_use.end()) return false;
  try {
    pool.free.give(reinterpret_cast<size_t>(data), block->second);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // Destructors call this, so it is better to leak the range than to throw.
  }
  pool.in_use.erase(block);
  return true;
}

void trim() {
  PackedWeights::clear_all();
  return_free_pages();
}

// Only whole huge pages go, since the system would split the others.
void return_free_pages() {
  Pool& pool = instance();
  const std::scoped_lock lock(pool.mutex);
  pool.unmap_idle(0);
  for (const auto& [start, size] : pool.free.ranges()) {
    const size_t first = round_up(start, kHugePage);
    const size_t end = (start + size) / kHugePage * kHugePage;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
}

size_t reserved_bytes() {
  const std::scoped_lock lock(instance().mutex);
  size_t total = 0;
  for (const Segment& segment : instance().segments) total += segment.size;
  return total;
}

}  // namespace tarry::runtime::pool
