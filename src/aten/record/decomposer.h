// PyTorch's own decompositions, which are in Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tarry::aten {

// Computes the op with other ops, and returns its results.
using Decomposer = std::vector<at::Tensor> (*)(const c10::OperatorHandle& op,
                                               const torch::jit::Stack& arguments);

// How it reports Ctrl-C, past all that takes an exception for a refusal.
struct Interrupted {
  std::exception_ptr error;
};

void set_decomposer(Decomposer decomposer);

}  // namespace tarry::aten
