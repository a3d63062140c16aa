// A wavefront interleaves consecutive loops over arrays that are too large for the caches, such as
// the time steps of a stencil. Each loop takes a band of rows in turn, a little behind the loop
// before it, and so finds that loop's results still in the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

// A loop whose iterations, its rows, can run in any order.
struct RowLoop {
  // The memory of one access: row `r` stays within `bytes` from the address `start + r * stride`.
  struct Footprint {
    int64_t start;
    int64_t bytes;
    int64_t stride;
    bool writes;
  };

  int64_t rows = 0;
  int64_t unit = 1;  // a range of rows starts at a multiple of this
  std::vector<Footprint> footprints;
  std::function<void(int64_t, int64_t)> run_rows;  // on the calling thread
  std::function<void()> run_whole;                 // in parallel, for when it joins no wavefront
};

// Whether an array of this size is larger than the team's L2 caches together.
bool outgrows_caches(const Threads& threads, int64_t bytes);

// Has the effect of running each loop whole, in order.
void run_wavefronts(const Threads& threads, std::span<const RowLoop> loops);

}  // namespace tarry::cpu
