// A nest, separated into a kernel, which holds all that shapes the machine code, and the
// arguments of one launch, which hold extents, strides, addresses and scalars. Nests that differ
// only in their sizes share a kernel.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/fusion/fusion.h"
#include "cpu/support/host.h"
#include "cpu/support/kernel_abi.h"

namespace tarry::cpu {

// An access's stride along each axis: the index of the argument that holds it, or one of the three
// strides that are built into the code.
using Pattern = ir::SmallVector<int, 6>;
inline constexpr int kZeroStride = -1;
inline constexpr int kUnitStride = -2;
inline constexpr int kDoubleStride = -3;

// A term of the nest, in one copy of its unrolled body. Operands are indices into `Kernel::body`.
struct Instruction {
  Term::Kind kind = Term::Compute;
  ir::Prim prim = ir::Prim::Undefined;  // of a Compute
  ir::DType dtype = ir::DType::I64;
  std::array<int, 3> operands{-1, -1, -1};
  int pattern = -1;  // of any other kind
  // The index of the argument that holds its address, its first position or its scalar. A Gather's
  // step and limit are the next two arguments.
  int argument = -1;
  int64_t constant = 0;  // the bits of a Constant

  bool is_reduction() const {
    return kind == Term::Compute && info(prim).family == ir::Family::Reduction;
  }
};

struct Kernel {
  struct Store {
    int instruction;
    int pattern;
    int argument;
  };

  int row_axes = 0;  // these come first, and the rest are column axes
  int axes = 0;
  int vector_axis = 0;  // the last row axis or the last axis
  int lanes = 1;
  bool has_scratch = false;  // whether a row fits the scratch of kernel_abi.h
  std::vector<Pattern> patterns;
  std::vector<Instruction> body;  // each after its operands
  std::vector<Store> stores;

  // Equal for kernels that have the same machine code.
  std::vector<int64_t> key() const;
};

// The run-time part of an offset, in elements. `scalar` is -1 if there is none.
inline int64_t shift_in(std::span<const int64_t> runtime_scalars, int scalar) {
  return scalar < 0 ? 0 : runtime_scalars[scalar];
}

struct Launch {
  // An argument that holds a byte offset, to which each run adds the value's address.
  struct Pointer {
    int argument;
    ir::ValueId value;  // kNoValue stands for the staging buffer: see memory_plan.h
    int shift_scalar;   // -1 if none
    int element_bytes;
  };
  // An argument that each run takes from its runtime scalars.
  struct Scalar {
    int argument;
    int scalar;
  };

  std::vector<int64_t> arguments;
  std::vector<Pointer> pointers;
  std::vector<Scalar> scalars;
  ir::Dims extents;
  int64_t work = 0;  // roughly, in vector instructions
  // Whether its two axes are the rows and the columns of the matmul whose epilogue it is.
  bool runs_on_blocks = false;
};

// Whether a row fits the scratch of kernel_abi.h. The kernel must have a column axis.
bool fits_scratch(const Kernel& kernel, const ir::Dims& extents);
int64_t work_of(const Kernel& kernel, const ir::Dims& extents, const Target& target);

// The stride that an entry of a Pattern stands for.
inline int64_t stride_in(const Launch& launch, int code) {
  return code >= 0 ? launch.arguments[code] : code == kZeroStride ? 0 : code == kUnitStride ? 1 : 2;
}

// Choices that the extents otherwise make. Overriding them lets a nest use another nest's kernel.
struct KernelOptions {
  int vectorised = -1;  // which loop: see `order_loops`
  bool wide = false;    // whether to take several vectors at a time, if the nest allows
  bool scratch = true;  // whether to use scratch, if a row fits
};

// If `staged`, the root is stored densely in the staging buffer, in the order of the nest's axes.
std::pair<Kernel, Launch> make_kernel(const ir::Graph& graph, const Nest& nest, bool staged,
                                      const Target& target,
                                      std::optional<KernelOptions> options = {});

}  // namespace tarry::cpu
