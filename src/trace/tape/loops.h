// Finds the iterations of a `scan` that are alike enough to be one loop. The tape has each of them
// written out, so gradients, random numbers and the op-by-op rerun know nothing of loops.
#pragma once

#include "trace/tape/assumptions.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

struct TapeLoop {
  // How the iterations get the value that a storage has as they start.
  enum class Source : uint8_t {
    None,       // they do not read it
    Carried,    // from the iteration before
    Invariant,  // it is one storage for all, which none writes
    Scanned,    // each has its own, from before the loop
  };

  // The storages that have the same place in every iteration.
  struct Role {
    std::vector<int> slots;  // by iteration
    const TensorType* type;  // of its first use
    Source source = Source::None;
    int carried_from = -1;  // a role
    bool is_written = false;
    bool is_collected = false;  // what the iterations leave in it is used after the loop
  };

  int first = 0;   // entry
  int period = 0;  // entries in an iteration
  int count = 0;
  std::vector<Role> roles;
  // By runtime scalar of the first iteration: how much it grows from each iteration to the next.
  std::vector<uint64_t> steps;
};

// In order. Only entries that are `needed` count, and those must be `inlined`.
std::vector<TapeLoop> find_loops(const Tape& tape, const Sample& sample,
                                 const std::vector<bool>& wanted, const std::vector<bool>& needed,
                                 const std::vector<bool>& inlined);

}  // namespace tarry::trace
