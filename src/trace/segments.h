// Plans a tape of new sizes quickly, where it is made of layers that repeat.
//
// The tape is cut where the least data passes from one op to the next. Equal segments share one
// program, and so do those that the new sizes do not touch. So a model of thirty layers needs half
// a layer planned for a new length of its cache.
#pragma once

#include "ir/hash.h"
#include "runtime/lru.h"
#include "trace/tape/tape.h"

namespace tarry::trace {

using ExecutableRef = std::shared_ptr<const runtime::Executable>;

class Segmenter {
 public:
  // Gives null if the tape is better planned whole, or has to be.
  ExecutableRef compile(const Tape& tape, const std::vector<bool>& wanted,
                        runtime::Backend& backend);
  void clear() { programs_.clear(); }

 private:
  static constexpr size_t kCapacity = 256;

  runtime::Lru<std::vector<int64_t>, ExecutableRef, WordsHash> programs_{kCapacity};
};

}  // namespace tarry::trace
