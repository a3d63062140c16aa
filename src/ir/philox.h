// Counter-based random numbers: Philox2x32-10 (Salmon et al., SC 2011). A draw depends only on
// its key and counter, so every tier computes the same one. cpu/codegen/emit_math.cpp has the
// vector form.
#pragma once

#include <cstdint>

#include "ir/hash.h"

namespace tarry::ir::philox {

inline constexpr int kRounds = 10;
inline constexpr uint32_t kMultiplier = 0xD256D193;
inline constexpr uint32_t kKeyStep = 0x9E3779B9;

inline uint64_t bits(uint32_t key, uint64_t counter) {
  auto left = static_cast<uint32_t>(counter);
  auto right = static_cast<uint32_t>(counter >> 32);
  for (int round = 0; round < kRounds; ++round, key += kKeyStep) {
    const uint64_t product = uint64_t{left} * kMultiplier;
    left = static_cast<uint32_t>(product >> 32) ^ key ^ right;
    right = static_cast<uint32_t>(product);
  }
  return uint64_t{left} << 32 | right;
}

struct Start {
  uint32_t key;
  uint64_t counter;
};

// The key has only 32 bits, so the seed also picks where the counters start.
inline Start start_of(uint64_t seed) {
  const uint64_t scrambled = mix(mix(1, seed), 2);
  return {static_cast<uint32_t>(scrambled), mix(scrambled, 3)};
}

// In [0, 1), from the leading bits.
template <class T>
T uniform(uint64_t bits) {
  if constexpr (sizeof(T) == 4) return static_cast<T>(static_cast<int32_t>(bits >> 40)) * 0x1p-24F;
  return static_cast<T>(static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53);
}

}  // namespace tarry::ir::philox
