// A reduction between ranks, as one that Gloo has and some scaling around it.
#pragma once

#include <ATen/TensorOperators.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "aten/device/torch_version.h"
#include "ir/prim.h"
#include "ir/text.h"

namespace tarry::aten {

// Scaling is left to the device, where it fuses with its neighbours.
class Reduction {
 public:
  using ReduceOp = c10d::ReduceOp;

  Reduction(ReduceOp op, int ranks) : op_(std::move(op)), ranks_(ranks) {}

  ReduceOp::RedOpType kind() const {
    return op_.op_ == ReduceOp::AVG || op_.op_ == ReduceOp::PREMUL_SUM ? ReduceOp::SUM : op_.op_;
  }

  // Empty for the bitwise ones, which NCCL lacks.
  std::optional<ir::Prim> combiner() const {
    switch (kind()) {
      case ReduceOp::SUM: return ir::Prim::Add;
      case ReduceOp::PRODUCT: return ir::Prim::Mul;
      case ReduceOp::MIN: return ir::Prim::Min;
      case ReduceOp::MAX: return ir::Prim::Max;
      default: return {};
    }
  }

  std::string setting() const {
    constexpr std::array kNames{"sum", "avg", "product", "min", "max", "and", "or", "xor"};
    return concat("op=", kNames.at(kind()));
  }

  at::Tensor before(const at::Tensor& x) const {
    TORCH_CHECK(kind() == op_.op_ || x.is_floating_point() || x.is_complex(),
                "An average or a scaled sum needs floating-point tensors, but got ",
                x.scalar_type());
    if (op_.op_ != ReduceOp::PREMUL_SUM) return x;
    const auto& scale = dynamic_cast<const torch_version::PreMulSumFactor&>(*op_.supplement_);
    return scale.tensor_factor.defined() ? x * scale.tensor_factor.reshape({})
                                         : x * scale.double_factor;
  }

  void after(const at::Tensor& x) const {
    if (op_.op_ == ReduceOp::AVG) x.div_(ranks_);
  }

 private:
  ReduceOp op_;
  int ranks_;
};

}  // namespace tarry::aten
