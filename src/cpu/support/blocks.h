// What the cache-blocked routines share: block sizes, strided matrices and scratch memory.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/processor.h"

namespace tarry::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }
// The same without a division, since the number of lanes is a power of two.
inline int64_t whole_vectors(int64_t count, int64_t lanes) { return (count + lanes - 1) & -lanes; }

// Divides `total` into the fewest parts of at most `most`, as equal as whole units allow, and gives
// their size. The last part may be smaller.
inline int64_t even_part_size(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = ceil_div(total, unit);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

// Where part `i` starts, if `total` is divided into `parts` parts of whole units.
inline int64_t part_start(int64_t total, int64_t unit, int64_t i, int64_t parts) {
  return std::min(total, ceil_div(total, unit) * i / parts * unit);
}

// The size of a block that is to stay in a core's L2 cache: half of it, which leaves the rest for
// what streams past. The bounds cover systems that report no size, or a cache that cores share.
inline int64_t cache_block_bytes() {
  constexpr int64_t kLeast = 128 << 10;
  constexpr int64_t kMost = 1 << 20;
  static const int64_t cache = runtime::l2_cache_bytes();
  return std::clamp(cache / 2, kLeast, kMost);
}

// A stride of at least `count` elements that is an odd number of cache lines. Rows that are so far
// apart fall in different sets of the cache, and do not evict each other.
template <class T>
int64_t conflict_free_stride(int64_t count) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(T);
  return (ceil_div(count, kLine) | 1) * kLine;
}

// A strided view of unknown size. One with no data stands for an absent operand.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row = 0;  // the stride from one row to the next, in elements
  int64_t column = 0;

  T* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  Matrix from(int64_t i, int64_t j) const { return {data ? at(i, j) : data, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
  Matrix<const T> read() const { return {data, row, column}; }
};

// A view of contiguous rows, whose element type the holder knows.
template <class Byte>
struct ByteMatrix {
  Byte* data = nullptr;
  int64_t row = 0;  // the stride, in bytes

  ByteMatrix from(int64_t i, int64_t bytes = 0) const { return {data + i * row + bytes, row}; }
  ByteMatrix<const std::byte> read() const { return {data, row}; }
};

template <class T>
auto as_bytes(Matrix<T> x) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return ByteMatrix<Byte>{reinterpret_cast<Byte*>(x.data), x.row * int64_t{sizeof(T)}};
}

// to += from
template <class T>
void add_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) to.at(i, 0)[j] += from.at(i, 0)[j];
  }
}

// Scratch memory that lasts for a scope. It comes from a stack that each thread has, so that a
// thread gets the same memory again and finds it in its cache. What does not fit comes from the
// pool.
class Workspace {
 public:
  struct Stack {
    runtime::BufferRef memory;
    int64_t used = 0;
    // The bytes that the thread's workspaces hold, with those from the pool, and the most so far.
    int64_t held = 0;
    int64_t peak = 0;
  };

  static Stack& of_this_thread() {
    thread_local Stack stack;
    return stack;
  }

  Workspace() : stack_(of_this_thread()), used_before_(stack_.used), held_before_(stack_.held) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    stack_.used = used_before_;
    stack_.held = held_before_;
  }

  template <class T>
  T* take(int64_t count) {
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLineBytes);
    stack_.peak = std::max(stack_.peak, stack_.held += bytes);
    if (stack_.used + bytes > kStackBlocks * cache_block_bytes())
      return reinterpret_cast<T*>(large_.emplace_back(runtime::allocate(bytes))->data());
    if (!stack_.memory) stack_.memory = runtime::allocate(kStackBlocks * cache_block_bytes());
    stack_.used += bytes;
    return reinterpret_cast<T*>(stack_.memory->data() + stack_.used - bytes);
  }

 private:
  // Room for a packed block and all that a task uses beside it.
  static constexpr int64_t kStackBlocks = 4;

  Stack& stack_;
  int64_t used_before_;
  int64_t held_before_;
  std::vector<runtime::BufferRef> large_;
};

}  // namespace tarry::cpu
