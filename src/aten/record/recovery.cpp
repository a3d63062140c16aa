#include "aten/record/recovery.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "aten/device/device.h"
#include "aten/device/storage.h"

namespace tarry::aten {

bool is_lost(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return is_lost(tensor._indices()) || is_lost(tensor._values());
  return on_device(tensor) && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tracer().is_lost(lazy_storage(tensor));
}

void forget_a_lost_gradient(const at::Tensor& tensor) {
  if (torch::autograd::get_current_graph_task_id() < 0) return;
  const auto node = torch::autograd::get_current_node();
  if (dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()) != nullptr && is_lost(tensor))
    tensor.zero_();
}

}  // namespace tarry::aten
