// The interfaces that PyTorch expects of an accelerator: a device guard, hooks and pinned memory.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <chrono>
#include <map>
#include <mutex>

#include "aten/device/autograd_threads.h"
#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/storage.h"

namespace tarry::aten {
namespace {

thread_local int current_index = 0;

void synchronize() {
  tracer().flush();
  tracer().wait();
}

// Each device has one stream, whose order is its tape's. So there is nothing for events to order.
class Guard final : public c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
 public:
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(autograd_has_counted_devices() ? tracer().device_count()
                                                                        : 0);
  }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { current_index = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = std::max<int>(device.index(), 0);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return device_at(std::exchange(current_index, index_of(device)));
  }

  c10::Stream getStream(c10::Device d) const noexcept override { return stream(d); }
  c10::Stream getDefaultStream(c10::Device d) const override { return stream(d); }
  c10::Stream getNewStream(c10::Device d, int) const override { return stream(d); }
  c10::Stream getStreamFromGlobalPool(c10::Device d, bool) const override { return stream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return stream(s.device()); }

  // An event that is timed holds the moment at which the work before it had finished.
  void record(void** event, const c10::Stream&, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (flag != c10::EventFlag::BACKEND_DEFAULT) return;
    synchronize();
    if (*event == nullptr) *event = new Moment;
    *static_cast<Moment*>(*event) = Moment::clock::now();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Both events must have enable_timing=True");
    const auto elapsed = *static_cast<Moment*>(end) - *static_cast<Moment*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Moment*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }

 private:
  using Moment = std::chrono::steady_clock::time_point;

  static c10::Stream stream(c10::Device device) noexcept {
    return c10::Stream(c10::Stream::DEFAULT,
                       device.has_index() ? device : device_at(current_index));
  }
};

// Ordinary host memory that remembers having been asked for as pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex_);
    if (data != nullptr) ends_[data] = static_cast<std::byte*>(data) + bytes;
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool owns(const void* data) {
    const std::scoped_lock lock(mutex_);
    const auto after = ends_.upper_bound(data);
    return after != ends_.begin() && std::less<const void*>()(data, std::prev(after)->second);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().ends_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const void*, const void*> ends_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  // Autograd asks this as it starts a backward pass on the device.
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    if (autograd_has_counted_devices() &&
        c10::AutogradState::get_tls_state().get_multithreading_enabled())
      start_autograd_threads();
    return true;
  }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(tracer().device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return current_device().index(); }
  at::Device getDeviceFromPtr(void*) const override { return current_device(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index_of(device_at(index)));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index_of(device_at(index)));
  }

  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().owns(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes, at::kByte);
  }
};

}  // namespace

int index_of(std::optional<c10::Device> device) {
  if (!device || !device->has_index()) return current_index;
  const int count = tracer().device_count();
  TORCH_CHECK(device->index() < count, "There is no device ", *device,
              count == 1 ? ": the only one is xla:" : ": the last one is xla:", count - 1);
  return device->index();
}

OnDevice::OnDevice(int64_t index)
    : before_(std::exchange(current_index, static_cast<int>(index))) {}

OnDevice::~OnDevice() { current_index = before_; }

void register_hooks() {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace tarry::aten
