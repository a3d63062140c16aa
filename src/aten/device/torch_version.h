// All that differs between the releases of PyTorch that Tarry builds against, 2.11 to 2.16. No
// other file tests the version or names something that one of them lacks.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#define TARRY_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

static_assert(TARRY_TORCH_AT_LEAST(2, 11), "Tarry needs PyTorch 2.11 or later");

namespace tarry::aten::torch_version {

// What a `ReduceOp::PREMUL_SUM` holds its factor in.
#if TARRY_TORCH_AT_LEAST(2, 13)
using PreMulSumFactor = c10d::PreMulSumSupplement;
#else
using PreMulSumFactor = c10d::NCCLPreMulSumSupplement;
#endif

}  // namespace tarry::aten::torch_version

#undef TARRY_TORCH_AT_LEAST
