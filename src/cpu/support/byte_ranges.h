// An injective region of an array, as runs of consecutive bytes in the order of memory.
#pragma once

#include <cstddef>

#include "ir/strided.h"

namespace tarry::cpu {

class ByteRanges {
 public:
  ByteRanges() = default;
  // `region` is in elements of `size` bytes.
  ByteRanges(const ir::Strided& region, int size);

  int64_t length() const { return length_; }
  int64_t count() const { return count_; }

  // Spreads dense elements over the runs.
  void paste(const std::byte* from, std::byte* to) const;
  // Copies those bytes from `start` to `end` that are in no run.
  void copy_around(const std::byte* from, std::byte* to, int64_t start, int64_t end) const;

 private:
  int64_t start_of(int64_t run) const;

  ir::Strided starts_;
  int64_t length_ = 0;
  int64_t count_ = 0;
};

}  // namespace tarry::cpu
