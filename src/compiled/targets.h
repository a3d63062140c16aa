// The kinds of processor that a model can be compiled for.
#pragma once

#include <string_view>

#include "cpu/support/host.h"

namespace tarry::compiled {

struct NamedTarget {
  std::string_view name;  // as python/_tarry/jit.py has it
  cpu::Target target;
  bool (*runs_here)();
};

// The best come first.
std::span<const NamedTarget> all_targets();
// Null if there is none of that name.
const NamedTarget* find_target(std::string_view name);

}  // namespace tarry::compiled
