// A parallel copy, which is plain C++ and needs no generated code.
#pragma once

#include <cstddef>

#include "cpu/support/host.h"

namespace tarry::cpu {

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes);

}  // namespace tarry::cpu
