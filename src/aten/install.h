#pragma once

#include "aten/device/device.h"

namespace tarry::aten {

// Creates the device and registers all of its kernels, once.
void install(const Setup& setup);

}  // namespace tarry::aten
