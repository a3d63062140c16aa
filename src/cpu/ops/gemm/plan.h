// The table of kernels: which code multiplies which types on this processor.
#pragma once

#include <optional>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/ops/gemm/finisher.h"
#include "cpu/ops/gemm/gemv.h"
#include "cpu/ops/gemm/micro_kernels.h"
#include "cpu/ops/gemm/packer.h"

namespace tarry::cpu::gemm {

struct Types {
  ir::DType a;
  ir::DType b;
  // What floats in `a` and `b` are rounded to before they are multiplied. It is not used if `a` is
  // integers.
  ir::DType precision;
  ir::DType result;
  // These three are for a `b` of integers.
  std::optional<ir::DType> scales;
  std::optional<ir::DType> zeros;
  bool is_grouped = false;
};

// One way to multiply `a` by packed panels.
struct Method {
  std::shared_ptr<const MicroKernels> kernels;
  Packer stager;                             // copies `a` into the form that the kernels read
  std::shared_ptr<const Expander> expander;  // null if they read the panels as they are
};

Packer packer_for(ir::DType from, ir::DType to, KernelCache& cache);

// It holds the code for every size, so a product of other sizes compiles nothing.
class Plan {
 public:
  Plan(const Types& types, KernelCache& cache);

  // How a `b` is packed if its values are not looked at first.
  PanelFormat format(int64_t depth, int64_t groups = 1) const;
  const Method& method(Packing packing, int64_t rows) const;

  Types types;
  Packer packer;  // of `b`
  Packer scale_packer;
  Packer zero_packer;
  Sums sums;
  std::shared_ptr<const Finisher> finisher;
  // For a few rows times a `b` of floats that is read as it lies.
  std::shared_ptr<const GemvKernels> gemv;
  Packer widener;  // of `a`

 private:
  struct Methods {
    Method for_few_rows;
    Method for_many_rows;
  };

  PanelFormat format_;
  int64_t step_ = 0;
  Methods wide_;    // for the packing in `format_`
  Methods narrow_;  // for U4
};

}  // namespace tarry::cpu::gemm
