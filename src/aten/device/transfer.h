#pragma once

#include <ATen/core/Tensor.h>

namespace tarry::aten {

// A device tensor with the values that the host tensor has now. Pass the only reference to give
// up the memory and save the copy.
at::Tensor upload(at::Tensor host);

void copy_to_device(const at::Tensor& to, const at::Tensor& from);
void copy_to_host(const at::Tensor& to, const at::Tensor& from);
void copy_between_devices(const at::Tensor& to, const at::Tensor& from);
at::Scalar item(const at::Tensor& self);

}  // namespace tarry::aten
