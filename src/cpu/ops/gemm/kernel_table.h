// The table of micro-kernels. A micro-kernel computes a tile of mr x nr results, and keeps their
// accumulators in registers. To add one, add a row in kernel_table.cpp, and teach an emitter its
// instruction. The driver and the tests find it there.
#pragma once

#include <span>
#include <string_view>

#include "cpu/ops/gemm/panel_format.h"
#include "cpu/support/host.h"

namespace tarry::cpu {
class RoutineEmitter;
}

namespace tarry::cpu::gemm {

struct TileShape;

enum class Instruction : uint8_t {
  Fma,        // on any B, which is decoded to floats in registers
  Dpbf16ps,   // AVX512-BF16
  Vnni,       // vpdpbusd
  Pmaddubsw,  // whose 16-bit sums a B of four bits cannot saturate
  Pmaddwd,
  Tdpbf16ps,  // AMX
  Tdpbusd,    // AMX
  Bfmmla,     // Arm's, like the rest
  Bfdot,
  Smmla,
  Sdot,
  Smlal,
};

struct KernelDescriptor {
  std::string_view name;
  bool (*runs_on)(const Target&);
  Instruction instruction;
  // As the kernel reads it. I16 is unsigned bytes, of which each four are widened in the order 0,
  // 2, 1, 3.
  ir::DType a;
  Packing b;
  int mr;
  int nr_vectors;  // nr, in vectors of accumulators. If 0, it is one for every eight registers.
  int kr;          // the elements of B in a lane
  int k_step;      // K is padded to a multiple of this
  bool can_scale_groups;
  void (*emit)(RoutineEmitter&, const KernelDescriptor&, const TileShape&);

  ir::DType accumulator() const { return is_float(a) ? math_type(a) : ir::DType::I32; }
  // What A is converted to as it is staged.
  ir::DType staged() const { return a == ir::DType::I16 ? ir::DType::U8 : a; }
  int vectors(const Target& target) const {
    return nr_vectors != 0 ? nr_vectors : target.vector_registers / 8;
  }
  // Whether it takes any M, N and K, and so can read and write matrices where they lie. The other
  // kernels need A staged and B packed, and write whole tiles.
  bool takes_any_shape() const { return k_step == 1; }
  // Arm's matrix instructions multiply 64 bits from each of two rows by as much of two columns. A
  // is staged with the rows of each pair interleaved, 64 bits at a time.
  int rows_at_once() const {
    return instruction == Instruction::Bfmmla || instruction == Instruction::Smmla ? 2 : 1;
  }
  bool is_amx() const {
    return instruction == Instruction::Tdpbf16ps || instruction == Instruction::Tdpbusd;
  }
};

std::span<const KernelDescriptor> kernel_table();

// The quickest kernel for these types on `target`, or null. `a` is U8 for any integers.
const KernelDescriptor* find_kernel(const Target& target, ir::DType a, Packing b,
                                    bool scales_groups = false);
// Likewise for two matrices of one float dtype, multiplied without widening.
inline const KernelDescriptor* find_native_kernel(const Target& target, ir::DType dtype) {
  return find_kernel(target, dtype, packing_of(dtype));
}

}  // namespace tarry::cpu::gemm
