#include "cpu/support/targets.h"

#include <algorithm>

#include "runtime/processor.h"

namespace tarry::cpu {
namespace {

constexpr std::string_view kArm = "aarch64";

bool is_amx(std::string_view feature) { return feature.starts_with("amx"); }

}  // namespace

Target NamedTarget::target() const {
  const auto has = [&](std::string_view x) { return std::ranges::count(features, x) > 0; };
  if (level == kArm) {
    return {.vector_bytes = 16,
            .vector_registers = 32,
            .has_byte_dots = has("dotprod"),
            .has_bfloat16_dots = has("bf16"),
            .has_matrix_instructions = has("i8mm")};
  }
  const bool is_wide = level == "x86-64-v4";
  return {.vector_bytes = is_wide                ? 64
                          : level == "x86-64-v3" ? 32
                                                 : 16,
          .vector_registers = is_wide ? 32 : 16,
          .is_x86 = true,
          .has_ssse3 = level != "x86-64" || has("ssse3"),
          .has_byte_dots = has(is_wide ? "avx512vnni" : "avxvnni"),
          .has_bfloat16_dots = is_wide && has("avx512bf16"),
          .has_matrix_instructions = has("amx-int8")};
}

bool NamedTarget::runs_here() const {
  return runtime::has_feature(level) && std::ranges::all_of(features, runtime::has_feature) &&
         (std::ranges::none_of(features, is_amx) || runtime::request_amx());
}

std::string_view NamedTarget::triple() const {
  return level == kArm ? "aarch64-unknown-linux-gnu" : "x86_64-unknown-linux-gnu";
}

std::string_view NamedTarget::cpu() const { return level == kArm ? "generic" : level; }

// Arm's kernels fill all of its registers, so each is compiled in one way only: the way in which
// the tests have found no spills.
std::span<const NamedTarget> all_targets() {
  // clang-format off
  static const auto* const targets = new std::vector<NamedTarget>{
    {"x86-64-v4+amx",   "x86-64-v4", {"avx512vnni", "avx512bf16", "amx-bf16", "amx-int8"}},
    {"x86-64-v4+dots",  "x86-64-v4", {"avx512vnni", "avx512bf16"}},
    {"x86-64-v4+vnni",  "x86-64-v4", {"avx512vnni"}},
    {"x86-64-v4",       "x86-64-v4"},
    {"x86-64-v3+vnni",  "x86-64-v3", {"avxvnni"}},
    {"x86-64-v3",       "x86-64-v3"},
    {"x86-64-v2",       "x86-64-v2"},
    {"x86-64",          "x86-64"},
    {"aarch64+i8mm",    kArm, {"dotprod", "bf16", "i8mm"}, "neoverse-v2"},
    {"aarch64+bf16",    kArm, {"dotprod", "bf16"},         "neoverse-v2"},
    {"aarch64+dotprod", kArm, {"dotprod"},                 "neoverse-n1"},
    {"aarch64",         kArm, {},                          "neoverse-n1"},
  };
  // clang-format on
  return *targets;
}

const NamedTarget* find_target(std::string_view name) {
  const auto found = std::ranges::find(all_targets(), name, &NamedTarget::name);
  return found == all_targets().end() ? nullptr : &*found;
}

const NamedTarget& native_target() {
  return *std::ranges::find_if(all_targets(), &NamedTarget::runs_here);
}

const NamedTarget& host_target() {
  static const NamedTarget* const host = [] {
    auto* const target = new NamedTarget(native_target());
    for (const std::string_view feature : runtime::processor_features()) {
      const bool is_level = find_target(feature) != nullptr;
      if (!is_level && !is_amx(feature) && std::ranges::count(target->features, feature) == 0)
        target->features.push_back(feature);
    }
    return target;
  }();
  return *host;
}

}  // namespace tarry::cpu
