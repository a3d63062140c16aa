// The error for memory that cannot be had, on the host or on an accelerator.
#pragma once

#include <string>

namespace tarry::runtime {

// A second base class of what `throw_out_of_memory` throws, by which the core catches it. The first
// is the frontend's own class for that error, and derives from std::exception.
struct OutOfMemory {};

[[noreturn]] void throw_out_of_memory(const std::string& detail);

// `thrower` must throw an exception with that message and both base classes. Until this is called,
// the first is std::runtime_error.
void set_out_of_memory_thrower(void (*thrower)(const std::string& message));

}  // namespace tarry::runtime
