// The emitters of LLVM IR for kernels. They write vector code themselves, and LLVM's vectorisers
// never run.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/codegen/writer.h"
#include "cpu/fusion/kernel.h"

namespace tarry::cpu {

// Defines a KernelFunction.
void emit_kernel(Writer& w, const Kernel& kernel, std::string_view name, const Target& target);

// The LLVM type of a value in a register. 16-bit floats are held as their bits, in an i16.
std::string_view element_of(ir::DType dtype);
Reg emit_constant(ir::DType dtype, int64_t bits);

// `dtype` is that of the last operand, and `result` differs from it only for a conversion.
Reg emit_pointwise(Writer& w, ir::Prim prim, ir::DType dtype, ir::DType result,
                   const std::vector<Reg>& operands, const Target& target);

// Rounds a float that goes into a matmul, or comes out of one, to `dtype`. Unlike a conversion it
// may flush subnormals to zero, as the instructions that multiply bfloat16 do.
Reg emit_sum_as(Writer& w, ir::DType dtype, const Reg& x, const Target& target);

// The transcendental primitives, on floats or doubles.
Reg emit_math(Writer& w, ir::Prim prim, const std::vector<Reg>& operands, const Target& target);
// A quicker exp, valid only where the result is a normal number or NaN.
Reg emit_bounded_exp(Writer& w, const Reg& x, const Target& target);
// A random number in [0, 1) for each lane of `counter`.
Reg emit_uniform(Writer& w, ir::DType dtype, const Reg& key, const Reg& counter);

// The value that a reduction starts from.
Reg emit_identity(ir::Prim reduction, ir::DType dtype);
// Reduces a vector's lanes to one scalar.
Reg emit_horizontal(Writer& w, ir::Prim reduction, ir::DType dtype, const Reg& x);

}  // namespace tarry::cpu
