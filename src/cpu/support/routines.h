// Parallel copies and random fills, which are plain C++ and need no generated code.
#pragma once

#include <cstddef>

#include "cpu/support/host.h"

namespace tarry::cpu {

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes);

// `out` holds floats or doubles. Element i is drawn from Philox with `key`, at `counter` + i.
void fill_uniform(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter);
void fill_normal(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter);

}  // namespace tarry::cpu
