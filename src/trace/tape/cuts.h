// Finds the layers of a tape, and the places in each at which the least data is in flight. Cutting
// there parts no ops that would gain much by being planned together.
#pragma once

#include <climits>

#include "trace/tape/tape.h"

namespace tarry::trace {

struct Cuts {
  // In positions among the needed entries. A temporary's life starts when it is first written.
  struct Life {
    int first = INT_MAX;
    int last = -1;
  };

  Cuts(const Tape& tape, const std::vector<bool>& wanted);

  std::vector<int> entries;  // those that are needed
  std::vector<Life> lives;   // by slot
  // Where each segment ends. Empty unless most of the tape is layers with weights of their own.
  std::vector<int> ends;
};

}  // namespace tarry::trace
