// Random fills. Draw i comes from Philox with `key`, at `counter` + i.
#pragma once

#include "cpu/support/host.h"

namespace tarry::cpu {

// `out` holds floats or doubles.
void fill_uniform(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter);
void fill_normal(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter);
// The order that sorts as many uniform doubles, with equal ones left in theirs.
void fill_permutation(const Threads& threads, std::span<int64_t> out, int64_t key, int64_t counter);

}  // namespace tarry::cpu
