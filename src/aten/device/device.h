// The "xla" device as PyTorch sees it.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/engine.h"
#include "trace/tracer.h"

namespace tarry::aten {

// PyTorch's one slot for an outside backend, which Python renames.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;
inline constexpr c10::DispatchKey kAutogradKey = c10::DispatchKey::AutogradPrivateUse1;
inline constexpr c10::DispatchKey kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;
inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

inline c10::Device device_at(int index) {
  return {kDeviceType, static_cast<c10::DeviceIndex>(index)};
}
inline bool on_device(const at::Tensor& tensor) { return tensor.key_set().has(kKey); }
// The index of `device`, or of this thread's current one if it has none. Throws if there is no
// such.
int index_of(std::optional<c10::Device> device = std::nullopt);
inline c10::Device current_device() { return device_at(index_of()); }

// Makes a device the current one while it lives.
class OnDevice {
 public:
  explicit OnDevice(int64_t index);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int before_;
};

struct Setup {
  trace::Frontend& frontend;
  cpu::Jit& jit;
  runtime::DiskCache& disk;
  runtime::Backend* backend;  // null for the CPU engine
  int device_count;
  bool asynchronous;
};

// Makes the engine, unless there is one, and a tracer. That replaces any earlier tracer, which must
// have run only graphs of CPU tensors. What `setup` refers to must outlive the last tensor.
void create_device(const Setup& setup);
cpu::Engine& engine();
trace::Tracer& tracer();

// These tell PyTorch of the device.
void register_hooks();
void register_storage();
void register_autocast();

}  // namespace tarry::aten
