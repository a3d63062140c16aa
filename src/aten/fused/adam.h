// Adam's step as one op on the tape. PyTorch's default records eight for each parameter, which is
// a third of what a small model's step costs.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace tarry::aten {

struct Adam {
  // Parameters, gradients, first and second moments, and for AMSGrad the greatest second moments.
  std::array<std::vector<at::Tensor>, 5> lists;
  std::vector<at::Tensor> steps;  // counters on the host
  double rate, beta1, beta2, decay, epsilon;
  bool amsgrad, maximize, decoupled;
};

// Gives false, having done nothing, unless the fused op would do what the default does.
bool try_fused_step(const Adam& adam);

}  // namespace tarry::aten
