// The interfaces that PyTorch expects of an accelerator: a device guard, hooks and pinned memory.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

#include "aten/device.h"
#include "aten/generator.h"
#include "aten/storage.h"

namespace tarry::aten {
namespace {

// One device with one stream, whose order is the tape's. So there is nothing for events to order.
class Guard final : public c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
 public:
  c10::Device getDevice() const override { return the_device(); }
  void setDevice(c10::Device device) const override { check_index(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    check_index(device);
    return the_device();
  }

  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const c10::Stream&) const override { tracer().flush(); }
  void synchronizeEvent(void*) const override { tracer().flush(); }
  void synchronizeDevice(c10::DeviceIndex) const override { tracer().flush(); }

 private:
  static c10::Stream stream() noexcept { return c10::Stream(c10::Stream::DEFAULT, the_device()); }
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
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void*) const override { return the_device(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return new_generator(); }

  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().owns(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes, at::kByte);
  }
};

}  // namespace

void register_hooks() {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace tarry::aten
