// The whole primitives and copies that are plain C++.
#pragma once

#include <cstddef>

#include "cpu/host.h"

namespace tarry::cpu {

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes);

// Regions are in elements of `size` bytes, and are injective.

// In bytes.
struct Gap {
  int64_t start;
  int64_t end;
};

// In order, they cover at least what lies outside `region`.
std::vector<Gap> gaps_around(int64_t bytes, const ir::Strided& region, int size);
// Copies those parts of the gaps that lie from `start` to `end`.
void copy_gaps(std::span<const Gap> gaps, const std::byte* from, std::byte* to, int64_t start,
               int64_t end);
// Spreads dense elements over `region`, in the order of memory.
void paste(const std::byte* from, std::byte* to, const ir::Strided& region, int size);

// `out` holds floats or doubles.
void fill_uniform(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                  int64_t counter);
void fill_normal(const Threads& threads, ir::DType dtype, void* out, int64_t count, int64_t key,
                 int64_t counter);

}  // namespace tarry::cpu
