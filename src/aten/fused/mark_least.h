// tarry::mark_least(keys, weights, limits) is the primitive MarkLeast, with which top-p sampling
// needs no sort.
#pragma once

#include <ATen/core/Tensor.h>

namespace tarry::aten {

// Whether the op takes tensors of these dtypes and shapes.
bool describes_mark_least(const at::Tensor& keys, const at::Tensor& weights,
                          const at::Tensor& limits);

void define_mark_least();

}  // namespace tarry::aten
