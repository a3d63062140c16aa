// Hashing of the word sequences that key every cache.
#pragma once

#include <cstdint>
#include <vector>

namespace tarry {

inline uint64_t mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15ULL;
  return state ^ (state >> 29);
}

struct WordsHash {
  size_t operator()(const std::vector<int64_t>& words) const {
    uint64_t state = words.size();
    for (int64_t word : words) state = mix(state, word);
    return state;
  }
};

}  // namespace tarry
