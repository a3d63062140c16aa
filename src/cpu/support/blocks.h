// What the blocked products share: sizes of blocks, strided matrices, and memory to work in.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/buffer.h"

namespace tarry::cpu {

alignas(64) inline constexpr std::array<std::byte, 256> kZeros{};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }

// The size of each of the fewest equal parts, in whole units, that are no larger than `most`.
inline int64_t even_part_size(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = ceil_div(total, unit);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

// Where part `i` starts, of `parts` that share `total` in whole units.
inline int64_t part_start(int64_t total, int64_t unit, int64_t i, int64_t parts) {
  return std::min(total, ceil_div(total, unit) * i / parts * unit);
}

// As much as stays in a core's own cache beside what streams past it.
inline int64_t cache_block_bytes() {
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::clamp<int64_t>(cache / 2, 128 << 10, 1 << 20);
}

// A stride of at least `count` elements that is an odd number of cache lines, so that the rows that
// it parts fall in different sets of the cache.
template <class T>
int64_t conflict_free_stride(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (ceil_div(count, kLine) | 1) * kLine;
}

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row = 0;
  int64_t column = 0;

  T* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  Matrix from(int64_t i, int64_t j) const { return {data ? at(i, j) : data, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
  Matrix<const T> read() const { return {data, row, column}; }
};

// Memory for the length of a scope. A thread keeps getting the same, which is then in its cache.
class Workspace {
 public:
  Workspace() : start_(own().used) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { own().used = start_; }

  template <class T>
  T* take(int64_t count) {
    Stack& stack = own();
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    if (stack.used + bytes > 4 * cache_block_bytes())
      return reinterpret_cast<T*>(large_.emplace_back(runtime::allocate(bytes))->data());
    if (!stack.memory) stack.memory = runtime::allocate(4 * cache_block_bytes());
    stack.used += bytes;
    return reinterpret_cast<T*>(stack.memory->data() + stack.used - bytes);
  }

 private:
  struct Stack {
    runtime::BufferRef memory;
    int64_t used = 0;
  };

  static Stack& own() {
    thread_local Stack stack;
    return stack;
  }

  int64_t start_;
  std::vector<runtime::BufferRef> large_;
};

}  // namespace tarry::cpu
