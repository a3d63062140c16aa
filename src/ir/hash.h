// Hashing of the word sequences that key every cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace tarry {

inline uint64_t mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15ULL;
  return state ^ (state >> 29);
}

// The same in every process.
inline uint64_t hash_bytes(std::string_view bytes) {
  uint64_t state = mix(1, bytes.size());
  for (size_t i = 0; i < bytes.size(); i += 8) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + i, std::min<size_t>(8, bytes.size() - i));
    state = mix(state, word);
  }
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
