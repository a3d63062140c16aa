// A second version of a kernel, for runs whose runtime scalars are like those it was compiled with.
//
// One program serves all values of its runtime scalars. So two reads of the same slice each have an
// offset of their own, and `a + b` multiplies `b` by its `alpha`. In nearly every run those offsets
// are equal and that factor is 1. A specialisation assumes so, and is guarded by a check at each
// launch. It gives the same numbers as the general kernel.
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
    std::vector<std::pair<int, int>> equal;       // pairs of arguments
    std::vector<std::pair<int, int64_t>> values;  // an argument and its value

    bool hold(std::span<const int64_t> arguments) const;
  };

  // Specialises a kernel for `runtime_scalars`, if that saves enough to be worth compiling.
  static std::optional<Specialisation> find(
      const Kernel& kernel, const Launch& launch,
      std::span<const runtime::RuntimeScalar> runtime_scalars);

  Kernel kernel;  // takes the same arguments
  Guards guards;
};

}  // namespace tarry::cpu
