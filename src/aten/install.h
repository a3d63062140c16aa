// The two installations: the engine, which compiling CPU tensors needs, and then the device.
#pragma once

#include "aten/device/device.h"

namespace tarry::aten {

// Makes the engine, and registers the kernels that record a graph on stand-ins for its arguments.
// Those kernels see only tensors with our dispatch key, so the rest of PyTorch is as it was. Once.
void start_engine(trace::Frontend& frontend, cpu::Jit& jit, runtime::DiskCache& disk);

// Gives PyTorch the devices, which run on `backend`, or on the engine if that is null. Once, after
// `start_engine`.
void install_device(runtime::Backend* backend, int device_count, bool asynchronous);

}  // namespace tarry::aten
