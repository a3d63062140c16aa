// The LLVM IR emitters. We choose the vectors; LLVM's vectorisers never run.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/codegen/writer.h"
#include "cpu/fusion/kernel.h"

namespace tarry::cpu {

// Defines a KernelFunction.
void emit_kernel(Writer& w, const Kernel& kernel, std::string_view name, const Target& target);

// How a value is held in a register. Halves are held as their bits.
std::string_view element_of(ir::DType dtype);
Reg emit_constant(ir::DType dtype, int64_t bits);

// `dtype` is that of the last operand, and `result` differs from it only for a conversion.
Reg emit_pointwise(Writer& w, ir::Prim prim, ir::DType dtype, ir::DType result,
                   const std::vector<Reg>& operands, const Target& target);

// The transcendental primitives, on floats or doubles.
Reg emit_math(Writer& w, ir::Prim prim, const std::vector<Reg>& operands, const Target& target);
// For NaN, and for arguments whose result is a normal number.
Reg emit_bounded_exp(Writer& w, const Reg& x, const Target& target);
Reg emit_uniform(Writer& w, ir::DType dtype, const Reg& key, const Reg& counter);

// What a reduction starts from, and the folding of a vector's lanes into one.
Reg emit_identity(ir::Prim reduction, ir::DType dtype);
Reg emit_horizontal(Writer& w, ir::Prim reduction, ir::DType dtype, const Reg& x);

}  // namespace tarry::cpu
