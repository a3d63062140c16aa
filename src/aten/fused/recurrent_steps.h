// Steps of a recurrent layer on tensors: as one op of our own, or as the many that autograd and
// PyTorch's transforms can see into.
#pragma once

#include <ATen/core/Tensor.h>

#include "aten/fused/recurrent_cells.h"

namespace tarry::aten::recurrent {

enum class Ops : uint8_t { One, Many };

Forward<at::Tensor> forward(Ops ops, const Layer<at::Tensor>& layer, const at::Tensor& inputs,
                            const State<at::Tensor>& first);
Backward<at::Tensor> backward(Ops ops, const Layer<at::Tensor>& layer, const at::Tensor& inputs,
                              const Forward<at::Tensor>& given);

void define_ops();

}  // namespace tarry::aten::recurrent
