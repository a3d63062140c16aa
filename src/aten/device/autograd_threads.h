// Autograd starts a thread for each device at a process's first backward pass, even one on the CPU,
// and from then on refuses to run in a forked child. Our backward passes only record, nearly always
// on the calling thread. So autograd is shown no device until it has made that decision, and gets
// its threads from us if it ever needs them.
#pragma once

namespace tarry::aten {

// Whether the device guard may admit to having devices.
bool autograd_has_counted_devices();
// Makes it count them now. Must come before the first tensor on the device.
void let_autograd_count_devices();
// For a backward pass on the device that is about to start with multithreading enabled.
void start_autograd_threads();

}  // namespace tarry::aten
