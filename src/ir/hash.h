// Hashing of the word sequences that key every cache.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace tarry {

inline uint64_t mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15ULL;
  return state ^ (state >> 29);
}

// The same in every process and every release, since compiled models store it.
inline uint64_t hash_bytes(std::string_view bytes) {
  uint64_t state = mix(1, bytes.size());
  const auto add = [&](size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), count);
    state = mix(state, word);
    bytes.remove_prefix(count);
  };
  while (bytes.size() >= sizeof state) add(sizeof state);
  if (!bytes.empty()) add(bytes.size());
  return state;
}

struct WordsHash {
  size_t operator()(const std::vector<int64_t>& words) const {
    uint64_t state = words.size();
    for (int64_t word : words) state = mix(state, word);
    return state;
  }
};

}  // namespace tarry
