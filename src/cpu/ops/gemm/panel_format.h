// How `b` is packed. A word is 32 bits of one column: its next one, two, four or eight elements
// along the depth, which is what the processor's dot products take in each lane. A panel is a few
// vectors of columns at the full depth. It is a list of rows, each with a word for every column:
//   a row of scales for each group, then a row of zero points for each, both as floats;
//   a row of column sums, if `a` is integers and there is one group;
//   the rows of elements.
// A group is a range of the depth with one scale. Each is padded to whole steps of the kernel.
#pragma once

#include <cstdint>

namespace tarry::cpu::gemm {

inline constexpr int64_t kWordBytes = 4;

// Byte i of a U4 word holds element i in its low half, and element 4 + i in its high half.
enum class Packing : uint8_t { F32, BF16, F16, I8, U4 };

inline bool is_integer(Packing packing) { return packing >= Packing::I8; }

inline int64_t bits_of(Packing packing) {
  switch (packing) {
    case Packing::F32: return 32;
    case Packing::I8: return 8;
    case Packing::U4: return 4;
    default: return 16;
  }
}

struct PanelFormat {
  Packing packing = Packing::F32;
  bool has_scales = false;
  bool has_zeros = false;
  bool a_is_integers = false;
  int64_t width = 0;  // in columns
  int64_t groups = 1;
  int64_t group_depth = 0;  // with its padding
  int64_t offset = 0;       // what was added to each integer to bring it into the packing's range

  bool has_sums() const { return a_is_integers && groups == 1; }
  int64_t depth() const { return groups * group_depth; }
  // The integer that pads a group: a byte of zero, as the packing has it.
  int64_t padding() const { return packing == Packing::U4 ? offset & 15 : 0; }
  int64_t row_bytes() const { return width * kWordBytes; }
  // Where each part starts, in bytes. The scales come first.
  int64_t zeros_at() const { return has_scales ? groups * row_bytes() : 0; }
  int64_t sums_at() const { return zeros_at() + (has_zeros ? groups * row_bytes() : 0); }
  int64_t elements_at(int64_t k = 0) const {
    return sums_at() + (has_sums() ? row_bytes() : 0) + k * width * bits_of(packing) / 8;
  }
  int64_t panel_bytes() const { return elements_at(depth()); }
};

}  // namespace tarry::cpu::gemm
