// A strided region of an array that does not overlap itself, as ranges of consecutive bytes. They
// all have one length, and are in the order of memory.
#pragma once

#include <cstddef>

#include "cpu/support/undo_log.h"
#include "ir/strided.h"

namespace tarry::cpu {

class ByteRanges {
 public:
  ByteRanges() = default;
  // `region` is in elements of `size` bytes.
  ByteRanges(const ir::Strided& region, int size);

  int64_t length() const { return length_; }
  int64_t count() const { return count_; }

  // Fills the ranges of `to` from the consecutive bytes at `from`.
  void paste(const std::byte* from, std::byte* to) const;
  void save(std::byte* array, UndoLog& undo) const;
  // Copies the bytes from `start` to `end` that lie outside the ranges.
  void copy_around(const std::byte* from, std::byte* to, int64_t start, int64_t end) const;

 private:
  int64_t start_of(int64_t range) const;

  ir::Strided starts_;  // in bytes
  int64_t length_ = 0;
  int64_t count_ = 0;
};

}  // namespace tarry::cpu
