// The "xla" device as PyTorch sees it.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/host.h"
#include "trace/tracer.h"

namespace tarry::aten {

// PyTorch's one slot for an outside backend, which Python renames.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;
inline constexpr c10::DispatchKey kAutogradKey = c10::DispatchKey::AutogradPrivateUse1;
inline constexpr c10::DispatchKey kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;
inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

inline c10::Device the_device() { return {kDeviceType, 0}; }
inline bool on_device(const at::Tensor& tensor) { return tensor.key_set().has(kKey); }
// Throws unless `device` is the one that exists.
void check_index(c10::Device device);

// Registers everything, once. The arguments must outlive the process's last tensor.
void install(trace::Frontend& frontend, cpu::Jit& jit);
trace::Tracer& tracer();

// The parts of `install`, in its order.
void register_hooks();
void register_storage();
void register_transfers();
void register_random();
void register_composites();
void register_foreach();
void register_recorder();

}  // namespace tarry::aten
