#include "aten/device/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include "aten/device/autograd_threads.h"
#include "aten/device/device.h"
#include "runtime/cgroup.h"
#include "runtime/metrics.h"
#include "runtime/pool.h"

namespace tarry::aten {
namespace {

// What the live tensors of one device would take in eager, whether or not they are computed yet.
struct Usage {
  void add(int64_t bytes) {
    const int64_t now = current.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    int64_t highest = peak.load(std::memory_order_relaxed);
    while (now > highest && !peak.compare_exchange_weak(highest, now, std::memory_order_relaxed)) {
    }
    total.fetch_add(bytes, std::memory_order_relaxed);
  }

  std::atomic<int64_t> current;
  std::atomic<int64_t> peak;
  std::atomic<int64_t> total;
};

std::array<Usage, std::numeric_limits<c10::DeviceIndex>::max()> usages;

class Allocator final : public c10::DeviceAllocator {
 public:
  // Programs compare data pointers to find aliases, so each storage gets a range of its own. The
  // ranges lie above any address that could be mapped.
  c10::DataPtr allocate(size_t bytes) override {
    let_autograd_count_devices();
    constexpr uintptr_t kFirst = uintptr_t{1} << 62;
    const uintptr_t address = kFirst + next_.fetch_add((bytes / 64 + 1) * 64) % (kFirst / 2);
    void* data = bytes == 0
                     ? nullptr
                     : reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    trace::LazyStorage* storage =
        trace::LazyStorage::create(static_cast<int64_t>(bytes), index_of());
    usages[storage->device].add(storage->bytes);
    static runtime::Counter& created = runtime::counter("CreateXlaTensor");
    created.fetch_add(1, std::memory_order_relaxed);
    return {data, storage, &release_storage, device_at(storage->device)};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "Memory on the xla device cannot be copied by address");
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { runtime::pool::trim(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const Usage& usage = usage_of(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    const c10::CachingAllocator::Stat bytes{usage.current, usage.peak, usage.total,
                                            std::max<int64_t>(usage.total - usage.current, 0)};
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = bytes;
    const auto pooled = static_cast<int64_t>(runtime::pool::reserved_bytes());
    stats.reserved_bytes[0] = {std::max(pooled, bytes.current), std::max(pooled, bytes.peak)};
    if (const auto known = backend().memory(index_of(device_at(device)))) {
      for (auto* each : {&stats.allocated_bytes, &stats.active_bytes}) {
        (*each)[0].current = known->in_use;
        (*each)[0].peak = known->peak;
      }
      stats.reserved_bytes[0] = {known->reserved, std::max(known->reserved, known->peak)};
    }
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override { usage_of(device).total = 0; }
  void resetPeakStats(c10::DeviceIndex device) override {
    usage_of(device).peak = usage_of(device).current.load();
    backend().reset_peak_memory(index_of(device_at(device)));
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    if (const auto known = backend().memory(index_of(device_at(device))); known && known->limit)
      return {*known->limit - known->in_use, *known->limit};
    const long page = sysconf(_SC_PAGESIZE);
    const runtime::Cgroup::Memory system{sysconf(_SC_PHYS_PAGES) * page,
                                         sysconf(_SC_AVPHYS_PAGES) * page};
    const auto group = runtime::Cgroup::of_this_process().memory().value_or(system);
    return {std::min(system.available, group.available), std::min(system.limit, group.limit)};
  }

 private:
  static runtime::Backend& backend() { return tracer().runner().device_backend(); }
  static Usage& usage_of(c10::DeviceIndex device) { return usages[index_of(device_at(device))]; }

  std::atomic<uintptr_t> next_ = 0;
};

}  // namespace

c10::Allocator* allocator() {
  static auto* const instance = new Allocator;
  return instance;
}

void release_storage(void* storage) {
  auto* released = static_cast<trace::LazyStorage*>(storage);
  usages[released->device].current.fetch_sub(released->bytes, std::memory_order_relaxed);
  released->release();
  static runtime::Counter& destroyed = runtime::counter("DestroyXlaTensor");
  destroyed.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace tarry::aten
