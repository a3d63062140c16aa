// The kinds of processor that code is generated for, by the JIT and for compiled models alike.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace tarry::cpu {

// What the emitters need to know of one.
struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_sleef = false;  // whether generated code may call SLEEF at this vector width
  bool is_x86 = false;     // or else aarch64
  bool has_ssse3 = false;
  bool has_byte_dots = false;            // VNNI, or Arm's sdot
  bool has_bfloat16_dots = false;        // AVX512-BF16, or Arm's bfdot
  bool has_matrix_instructions = false;  // AMX, or Arm's smmla
};

struct NamedTarget {
  std::string_view name;
  // By LLVM's names: an architecture or one of x86's levels, and the extensions beyond it.
  std::string_view level;
  std::vector<std::string_view> features;
  // The processor that LLVM orders instructions for. If empty, that is left to the compiler.
  std::string_view tuning;

  Target target() const;
  bool runs_here() const;
  // LLVM's names for the system and the processor.
  std::string_view triple() const;
  std::string_view cpu() const;
};

// The best of each architecture come first.
std::span<const NamedTarget> all_targets();
// Null if there is none of that name.
const NamedTarget* find_target(std::string_view name);
// The best that runs here.
const NamedTarget& native_target();
// That one, with every other feature that this processor has.
const NamedTarget& host_target();

}  // namespace tarry::cpu
