#include "runtime/pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "ir/text.h"
#include "runtime/derivatives.h"
#include "runtime/free_list.h"
#include "runtime/singleton.h"

namespace tarry::runtime::pool {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSegment = size_t{64} << 20;
// Idle segments beyond this are unmapped before another is mapped.
constexpr size_t kIdleBytes = kSegment;

struct Segment {
  void* mapping;
  size_t start;  // aligned to a huge page
  size_t size;
};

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
      munmap(segment.mapping, segment.size + 2 * kHugePage);
      return true;
    });
  }

  // The slack that aligns a segment also keeps its free ranges from merging with a neighbour's.
  bool map(size_t bytes) {
    const size_t size = std::max(kSegment, round_up(bytes + bytes / 16, kHugePage));
    void* mapping = mmap(nullptr, size + 2 * kHugePage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    madvise(mapping, size + 2 * kHugePage, MADV_HUGEPAGE);
    const size_t start = round_up(reinterpret_cast<size_t>(mapping), kHugePage);
    segments.push_back({mapping, start, size});
    free.give(start, size);
    return true;
  }
};

Pool& instance() { return singleton<Pool>(); }

void* try_allocate(size_t bytes) {
  Pool& pool = instance();
  const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
  const std::scoped_lock lock(pool.mutex);
  auto start = pool.free.take(size);
  for (size_t keep : {kIdleBytes, size_t{0}}) {
    if (start) break;
    pool.unmap_idle(keep);
    if (pool.map(size)) start = pool.free.take(size);
  }
  if (!start) return nullptr;
  void* data = reinterpret_cast<void*>(*start);  // NOLINT(performance-no-int-to-ptr)
  pool.in_use.emplace(data, size);
  return data;
}

}  // namespace

void* allocate(size_t bytes) {
  if (void* data = try_allocate(bytes)) return data;
  Derivatives::clear_all();
  if (void* data = try_allocate(bytes)) return data;
  throw OutOfMemory(concat("Tarry is out of memory: cannot allocate ", bytes, " bytes"));
}

bool release(void* data) {
  Pool& pool = instance();
  const std::scoped_lock lock(pool.mutex);
  const auto block = pool.in_use.find(data);
  if (block == pool.in_use.end()) return false;
  pool.free.give(reinterpret_cast<size_t>(data), block->second);
  pool.in_use.erase(block);
  return true;
}

void trim() {
  Derivatives::clear_all();
  const std::scoped_lock lock(instance().mutex);
  instance().unmap_idle(0);
}

size_t reserved_bytes() {
  const std::scoped_lock lock(instance().mutex);
  size_t total = 0;
  for (const Segment& segment : instance().segments) total += segment.size;
  return total;
}

}  // namespace tarry::runtime::pool
