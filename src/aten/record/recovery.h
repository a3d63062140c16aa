// Going on with training after an op has failed.
//
// The error comes late, so the user's code has already run the rest of the step. It has stored
// gradients, and perhaps an optimizer's first state, in tensors that are now lost. Eager would have
// raised before making them. So they are forgotten when they are next met, and are made anew.
#pragma once

#include <ATen/core/Tensor.h>

namespace tarry::aten {

// Whether it is on the device, and was to be computed by or after an op that failed.
bool is_lost(const at::Tensor& tensor);

// For the tensor that an `add_` updates. If that is autograd adding to a lost gradient, zeroes it.
void forget_a_lost_gradient(const at::Tensor& tensor);

}  // namespace tarry::aten
