// Runs consecutive loops over large arrays as one wave: each takes a band of rows in turn, a little
// behind the one before, and so finds that one's results still in the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

// A loop whose rows are independent.
struct RowLoop {
  // Row `r` stays within `bytes` from `start + r * stride`.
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
  std::function<void()> run_whole;
};

// Whether an array of this size leaves the threads' own caches between two loops.
bool outgrows_caches(const Threads& threads, int64_t bytes);

// Has the effect of running each whole, in order.
void run_wavefronts(const Threads& threads, std::span<const RowLoop> loops);

}  // namespace tarry::cpu
