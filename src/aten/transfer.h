#pragma once

#include <ATen/core/Tensor.h>

namespace tarry::aten {

// A device tensor with the values that the host tensor has now. Pass the only reference to give
// up the memory and save the copy.
at::Tensor upload(at::Tensor host);

}  // namespace tarry::aten
