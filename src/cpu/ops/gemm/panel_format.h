// How B is packed. A panel holds `width` of the N columns of the result, for the whole of K. A lane
// is the next `kr` elements along K for one of those columns, which is what a dot-product
// instruction takes at once. A panel is a list of rows, each with an entry for every column:
//   a row of scales for each group, as float32;
//   a row of zero points for each, as float32, or as int8 if A is integers and there are groups;
//   a row of int32 column sums, if A is integers and there is one group;
//   the rows of lanes.
// Each group is padded along K to whole steps of the kernels.
#pragma once

#include <cstdint>

#include "cpu/support/blocks.h"
#include "ir/type.h"

namespace tarry::cpu::gemm {

// Of a scale, a zero point or an integer accumulator.
inline constexpr int64_t kParameterBytes = 4;

// Byte i of a U4 lane holds element i in its low half, and element kr / 2 + i in its high half.
enum class Packing : uint8_t { F64, F32, BF16, F16, I8, U4 };

inline bool is_integer(Packing packing) { return packing == Packing::I8 || packing == Packing::U4; }

inline int64_t bits_of(Packing packing) {
  switch (packing) {
    case Packing::F64: return 64;
    case Packing::F32: return 32;
    case Packing::I8: return 8;
    case Packing::U4: return 4;
    default: return 16;
  }
}

// The packing that holds any value of `dtype`.
inline Packing packing_of(ir::DType dtype) {
  switch (dtype) {
    case ir::DType::F64: return Packing::F64;
    case ir::DType::F32: return Packing::F32;
    case ir::DType::BF16: return Packing::BF16;
    case ir::DType::F16: return Packing::F16;
    default: return Packing::I8;
  }
}

struct PanelFormat {
  Packing packing = Packing::F32;
  bool has_scales = false;
  bool has_zeros = false;
  bool a_is_integers = false;
  bool zeros_were_unsigned = false;  // then as bytes they are 128 less
  std::array<uint8_t, 3> unused{};   // so that it has no padding
  int64_t kr = 1;
  int64_t width = 0;
  int64_t groups = 1;
  int64_t group_k = 0;  // with its padding
  int64_t offset = 0;   // what was added to each integer to bring it into the packing's range
  // If not 0, B is not packed. It is K x N floats with rows this many bytes apart, and its panels
  // lie side by side.
  int64_t unpacked_row = 0;

  bool has_column_sums() const { return a_is_integers && groups == 1; }
  bool has_byte_zeros() const { return has_zeros && a_is_integers && groups > 1; }
  int64_t zeros_row() const { return has_byte_zeros() ? width : parameter_row(); }
  int64_t k() const { return groups * group_k; }
  // The integer that pads a group: a byte of zero, as the packing has it.
  int64_t padding() const { return packing == Packing::U4 ? offset & 15 : 0; }
  // Element `i` of a lane of U4.
  int nibble(const std::byte* lane, int64_t i) const {
    return std::to_integer<int>(i < kr / 2 ? lane[i] & std::byte{15} : lane[i - kr / 2] >> 4);
  }
  int64_t lane_bytes() const { return kr * bits_of(packing) / 8; }
  int64_t parameter_row() const { return width * kParameterBytes; }
  int64_t lane_row() const { return unpacked_row != 0 ? unpacked_row : bytes_of(kr); }
  // Where each part of a panel starts, in bytes. The scales come first.
  int64_t zeros_at() const { return has_scales ? groups * parameter_row() : 0; }
  int64_t column_sums_at() const {
    return zeros_at() + (has_zeros ? round_up(groups * zeros_row(), parameter_row()) : 0);
  }
  int64_t elements_at(int64_t first_k = 0) const {
    if (unpacked_row != 0) return first_k * unpacked_row;
    return column_sums_at() + (has_column_sums() ? parameter_row() : 0) + bytes_of(first_k);
  }
  // From one panel to the next.
  int64_t panel_bytes() const { return unpacked_row != 0 ? bytes_of(1) : elements_at(k()); }
  // Of this many elements in each column of a panel.
  int64_t bytes_of(int64_t count) const { return count * width * bits_of(packing) / 8; }
};

}  // namespace tarry::cpu::gemm
