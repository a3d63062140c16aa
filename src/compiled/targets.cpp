#include "compiled/targets.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace tarry::compiled {
namespace {

#ifdef __x86_64__
#define TARRY_HAS(feature) (__builtin_cpu_supports(feature) != 0)
// Linux lets a process use the matrix unit's registers only once it has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
#define TARRY_HAS(feature) false
bool may_use_amx() { return false; }
#endif

bool v2() { return TARRY_HAS("x86-64-v2"); }
bool v3() { return TARRY_HAS("x86-64-v3"); }
bool v3_vnni() { return v3() && TARRY_HAS("avxvnni"); }
bool v4() { return TARRY_HAS("x86-64-v4"); }
bool v4_vnni() { return v4() && TARRY_HAS("avx512vnni"); }
bool v4_dots() { return v4_vnni() && TARRY_HAS("avx512bf16"); }
bool v4_amx() {
  return v4_dots() && TARRY_HAS("amx-bf16") && TARRY_HAS("amx-int8") && may_use_amx();
}
#undef TARRY_HAS

// clang-format off
constexpr std::array<NamedTarget, 7> kTargets{{
  // name              bytes registers SLEEF x86  VNNI   bfloat16 AMX
  {"x86-64-v4+amx",   {64, 32, false, true, true,  true,  true},  v4_amx},
  {"x86-64-v4+dots",  {64, 32, false, true, true,  true,  false}, v4_dots},
  {"x86-64-v4+vnni",  {64, 32, false, true, true,  false, false}, v4_vnni},
  {"x86-64-v4",       {64, 32, false, true, false, false, false}, v4},
  {"x86-64-v3+vnni",  {32, 16, false, true, true,  false, false}, v3_vnni},
  {"x86-64-v3",       {32, 16, false, true, false, false, false}, v3},
  {"x86-64-v2",       {16, 16, false, true, false, false, false}, v2},
}};
// clang-format on

}  // namespace

std::span<const NamedTarget> all_targets() { return kTargets; }

const NamedTarget* find_target(std::string_view name) {
  const auto* const found = std::ranges::find(kTargets, name, &NamedTarget::name);
  return found == kTargets.end() ? nullptr : found;
}

}  // namespace tarry::compiled
