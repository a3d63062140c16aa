// Chooses the kernels for a GEMM's types, when the program is compiled.
#pragma once

#include <optional>

#include "cpu/codegen/routine_cache.h"
#include "cpu/ops/gemm/finisher.h"
#include "cpu/ops/gemm/gemv.h"
#include "cpu/ops/gemm/micro_kernels.h"
#include "cpu/ops/gemm/packer.h"

namespace tarry::cpu::gemm {

struct Types {
  ir::DType a;
  ir::DType b;
  // What floats in A and B are rounded to before they are multiplied. It is not used if A is
  // integers.
  ir::DType precision;
  ir::DType result;
  // The scales, the zeros and the groups are those of a B of integers.
  std::optional<ir::DType> scales;
  std::optional<ir::DType> zeros;
  bool is_grouped = false;
  bool is_implicit = false;  // whether an index may stand for several dimensions

  static Types all(ir::DType dtype) { return {dtype, dtype, dtype, dtype}; }
};

// One way to multiply A by packed panels.
struct Method {
  std::shared_ptr<const MicroKernels> kernels;
  Packer stager;                             // copies A into the form that the kernels read
  std::shared_ptr<const Expander> expander;  // null if the kernels read the panels as they are

  const KernelDescriptor& kernel() const { return kernels->kernel; }
};

// A plan holds the code for every size, so a GEMM of other sizes compiles nothing.
class Plan {
 public:
  Plan(const Types& types, RoutineCache& cache);

  // How a B of N x K is packed, if its values are not looked at first.
  PanelFormat format(int64_t n, int64_t k, int64_t groups = 1) const;
  const Method& method(Packing packing, int64_t m) const;

  Types types;
  // Whether the kernels can read A where it lies. B can then take A's place too, if it has the
  // same dtype.
  bool reads_in_place = false;
  std::shared_ptr<const MicroKernels> indexed;  // for an A in place that is not regular
  Packer packer;                                // of B
  Packer scale_packer;
  Packer zero_packer;
  Accumulators accumulators;
  ir::DType accumulator_dtype;  // or float32, for int32
  std::shared_ptr<const Finisher> finisher;
  std::shared_ptr<const Transposer> transposer;  // of accumulators
  // For a few rows times a B of floats that is read where it lies. Null for other types.
  std::shared_ptr<const GemvKernels> gemv;
  Packer widener;  // of A, for GEMV

 private:
  struct Methods {
    Method for_few_rows;
    Method for_many_rows;
  };

  PanelFormat format_;
  int64_t k_step_ = 1;
  Methods wide_;    // for the packing in `format_`
  Methods narrow_;  // for U4
};

}  // namespace tarry::cpu::gemm
