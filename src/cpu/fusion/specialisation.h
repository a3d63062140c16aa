// So that one program serves all values, each use of a slice has an offset of its own, and `a + b`
// multiplies `b` by its `alpha`. A shortcut is a kernel for the usual runs, in which those offsets
// are equal and those factors are 1. It gives the same numbers.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/fusion/kernel.h"
#include "runtime/backend.h"

namespace tarry::cpu {

struct Specialisation {
  // What it assumes of a launch's arguments.
  struct Guards {
    std::vector<std::pair<int, int>> equal;
    std::vector<std::pair<int, int64_t>> values;

    bool hold(std::span<const int64_t> arguments) const;
  };

  // Suits a kernel to `words`, if that saves enough to be worth compiling.
  static std::optional<Specialisation> find(const Kernel& kernel, const Launch& launch,
                                            std::span<const runtime::Word> words);

  Kernel kernel;  // takes the same arguments
  Guards guards;
};

}  // namespace tarry::cpu
