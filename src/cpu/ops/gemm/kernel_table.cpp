#include "cpu/ops/gemm/kernel_table.h"

#include <algorithm>
#include <array>

#include "cpu/ops/gemm/tiles/emitters.h"

namespace tarry::cpu::gemm {
namespace {

using enum Instruction;
using A = ir::DType;
using B = Packing;

bool any(const Target&) { return true; }
bool x86(const Target& target) { return target.is_x86; }
bool ssse3(const Target& target) { return target.has_ssse3; }
bool vnni(const Target& target) { return x86(target) && target.has_byte_dots; }
bool avx512_bf16(const Target& target) { return x86(target) && target.has_bfloat16_dots; }
bool amx(const Target& target) { return x86(target) && target.has_matrix_instructions; }
bool arm(const Target& target) { return !target.is_x86; }
bool dotprod(const Target& target) { return arm(target) && target.has_byte_dots; }
bool bf16(const Target& target) { return arm(target) && target.has_bfloat16_dots; }
bool i8mm(const Target& target) { return arm(target) && target.has_matrix_instructions; }
bool bf16_i8mm(const Target& target) { return bf16(target) && i8mm(target); }

// For each pair of types, the quicker kernels come first. Six rows of accumulators, a row of B and
// an element of A fill 15 of 16 vector registers, or 29 of 32. Decoding B takes registers too.
// Compiled models name their kernels by the number of the row, so new rows go last.
// clang-format off
constexpr std::array<KernelDescriptor, 24> kTable{{
  // name             runs on      instruction  A        B        mr nr kr step groups emitter
  {"fma_f64",         any,         Fma,         A::F64,  B::F64,   6, 0, 1,  1, false, emit_vector_tile},
  {"fma_f32",         any,         Fma,         A::F32,  B::F32,   6, 0, 1,  1, false, emit_vector_tile},
  {"fma_bf16",        any,         Fma,         A::F32,  B::BF16,  4, 0, 2,  8, false, emit_vector_tile},
  {"fma_f16",         any,         Fma,         A::F32,  B::F16,   4, 0, 2,  8, false, emit_vector_tile},
  {"fma_int8",        x86,         Fma,         A::F32,  B::I8,    4, 0, 4,  8, false, emit_vector_tile},
  {"fma_int4",        x86,         Fma,         A::F32,  B::U4,    4, 0, 8,  8, false, emit_vector_tile},
  {"amx_bf16",        amx,         Tdpbf16ps,   A::BF16, B::BF16, 32, 2, 2, 32, false, emit_amx_tile},
  {"dpbf16ps",        avx512_bf16, Dpbf16ps,    A::BF16, B::BF16,  6, 0, 2,  8, false, emit_vector_tile},
  {"amx_int8",        amx,         Tdpbusd,     A::U8,   B::I8,   32, 2, 4, 64, false, emit_amx_tile},
  {"vnni_int8",       vnni,        Vnni,        A::U8,   B::I8,    6, 0, 4,  8, true,  emit_vector_tile},
  {"pmaddwd_int8",    x86,         Pmaddwd,     A::I16,  B::I8,    6, 0, 4,  8, true,  emit_vector_tile},
  {"vnni_int4",       vnni,        Vnni,        A::U8,   B::U4,    6, 0, 8,  8, true,  emit_vector_tile},
  {"pmaddubsw_int4",  ssse3,       Pmaddubsw,   A::U8,   B::U4,    6, 0, 8,  8, true,  emit_vector_tile},
  {"pmaddwd_int4",    x86,         Pmaddwd,     A::I16,  B::U4,    6, 0, 8,  8, true,  emit_vector_tile},
  {"fmla_int8",       arm,         Fma,         A::F32,  B::I8,    2, 0, 4,  8, false, emit_vector_tile},
  {"fmla_int4",       arm,         Fma,         A::F32,  B::U4,    2, 0, 8,  8, false, emit_vector_tile},
  {"bfmmla",          bf16_i8mm,   Bfmmla,      A::BF16, B::BF16,  6, 0, 4, 16, false, emit_vector_tile},
  {"bfdot",           bf16,        Bfdot,       A::BF16, B::BF16,  6, 0, 2,  8, false, emit_vector_tile},
  {"smmla_int8",      i8mm,        Smmla,       A::I8,   B::I8,    6, 0, 8, 32, true,  emit_vector_tile},
  {"sdot_int8",       dotprod,     Sdot,        A::I8,   B::I8,    6, 0, 4, 16, true,  emit_vector_tile},
  {"smlal_int8",      arm,         Smlal,       A::I16,  B::I8,    4, 0, 4,  8, true,  emit_vector_tile},
  {"smmla_int4",      i8mm,        Smmla,       A::I8,   B::U4,    6, 0, 16, 32, true, emit_vector_tile},
  {"sdot_int4",       dotprod,     Sdot,        A::I8,   B::U4,    6, 0, 8, 16, true,  emit_vector_tile},
  {"smlal_int4",      arm,         Smlal,       A::I16,  B::U4,    4, 0, 8,  8, true,  emit_vector_tile},
}};
// clang-format on

}  // namespace

std::span<const KernelDescriptor> kernel_table() { return kTable; }

const KernelDescriptor* find_kernel(const Target& target, ir::DType a, Packing b,
                                    bool scales_groups) {
  const auto* const found = std::ranges::find_if(kTable, [&](const KernelDescriptor& kernel) {
    return (is_float(kernel.a) ? kernel.a : A::U8) == a && kernel.b == b &&
           kernel.runs_on(target) && (kernel.can_scale_groups || !scales_groups);
  });
  return found == kTable.end() ? nullptr : found;
}

}  // namespace tarry::cpu::gemm
