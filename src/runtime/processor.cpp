// Features come from the instruction `cpuid`, through the compiler's run-time library, or on Arm
// from the words that Linux passes to a new process. Unlike /proc/cpuinfo, both are there in any
// sandbox, and describe the emulated processor under QEMU or Valgrind.
#include "runtime/processor.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "ir/text.h"

namespace tarry::runtime {

using Features = std::vector<std::pair<std::string_view, bool>>;

#ifdef __x86_64__

#define TARRY_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}
static Features detect_features() {
  return {{"x86-64", true},
          TARRY_FEATURE("x86-64-v2"),
          TARRY_FEATURE("x86-64-v3"),
          TARRY_FEATURE("x86-64-v4"),
          TARRY_FEATURE("ssse3"),
          TARRY_FEATURE("avx"),
          TARRY_FEATURE("f16c"),
          TARRY_FEATURE("fma"),
          TARRY_FEATURE("avxvnni"),
          TARRY_FEATURE("avx512vbmi"),
          TARRY_FEATURE("avx512vnni"),
          TARRY_FEATURE("avx512bf16"),
          TARRY_FEATURE("amx-bf16"),
          TARRY_FEATURE("amx-int8")};
}
#undef TARRY_FEATURE

bool request_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool is_amd() { return __builtin_cpu_is("amd") != 0; }

#elif defined(__aarch64__)

// The bits are Linux's HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
static Features detect_features() {
  const auto has = [](unsigned long word, int bit) { return (getauxval(word) >> bit & 1) != 0; };
  return {{"aarch64", true},
          {"dotprod", has(AT_HWCAP, 20)},
          {"i8mm", has(AT_HWCAP2, 13)},
          {"bf16", has(AT_HWCAP2, 14)}};
}

bool request_amx() { return false; }

bool is_amd() { return false; }

#else
#error "Tarry runs on x86-64 and aarch64"
#endif

const std::vector<std::string_view>& processor_features() {
  static const auto* const names = [] {
    auto* const found = new std::vector<std::string_view>;
    for (const auto& [name, is_there] : detect_features()) {
      if (is_there) found->push_back(name);
    }
    return found;
  }();
  return *names;
}

bool has_feature(std::string_view name) {
  return std::ranges::count(processor_features(), name) > 0;
}

// The C library knows the size only on x86.
int64_t l2_cache_bytes() {
  static const int64_t bytes = [] {
    const int64_t known = sysconf(_SC_LEVEL2_CACHE_SIZE);
    return known > 0 ? known : listed_l2_cache_bytes("/");
  }();
  return bytes;
}

int64_t listed_l2_cache_bytes(const std::filesystem::path& root) {
  for (int index = 0;; ++index) {
    const auto folder = root / concat("sys/devices/system/cpu/cpu0/cache/index", index);
    int level = 0;
    int64_t kibibytes = 0;
    if (!(std::ifstream(folder / "level") >> level)) return 0;
    if (level == 2 && std::ifstream(folder / "size") >> kibibytes) return kibibytes << 10;
  }
}

}  // namespace tarry::runtime
