// A generator is a seed and a count of the draws reserved so far.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace tarry::aten {

const at::Generator& default_generator(int device);
at::Generator new_generator(int device);

// Philox's key, and the first of a run of counters.
struct Draws {
  int64_t key;
  int64_t counter;
};

// Without a generator, from that of the current device.
Draws reserve(const std::optional<at::Generator>& generator, int64_t count);

// A CPU generator for a host call that reserved `draws`.
at::Generator host_generator(Draws draws);

}  // namespace tarry::aten
