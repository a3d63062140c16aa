// What a replay needs of autograd that Python cannot reach.
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>

#include "python/bindings.h"

namespace tarry::python {
namespace {

using TensorVector = std::vector<at::Tensor>;

// A tensor without values, whose gradient goes where that of the node's `output` would.
at::Tensor tensor_at(const py::handle& node, uint32_t output) {
  if (!torch::autograd::THPCppFunction_Check(node.ptr()))
    raise_refused("its backward pass would run Python");
  const auto& function = reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata;
  const torch::autograd::InputMetadata& expected = function->input_metadata(output);
  at::Tensor tensor = at::empty_symint(expected.shape_as_dim_vector(), expected.options());
  torch::autograd::impl::set_gradient_edge(tensor, {function, output});
  return tensor;
}

// The gradients of `outputs` for `inputs`, as if those were leaves without hooks. Each input's
// edges lead to its stand-in meanwhile, so nothing beyond an input runs.
TensorVector gradients_between(const TensorVector& outputs, const TensorVector& seeds,
                               const TensorVector& inputs, const TensorVector& stand_ins) {
  using torch::autograd::Edge;
  using torch::autograd::impl::gradient_edge;
  std::unordered_map<Edge, Edge> detours;
  for (size_t i = 0; i < inputs.size(); ++i)
    detours.emplace(gradient_edge(inputs[i]), gradient_edge(stand_ins.at(i)));
  std::vector<std::pair<Edge*, Edge>> originals;
  const auto restore = c10::make_scope_exit([&] {
    for (auto& [edge, original] : originals) *edge = std::move(original);
  });
  std::vector<torch::autograd::Node*> pending;
  std::unordered_set<torch::autograd::Node*> seen;
  const auto visit = [&](torch::autograd::Node* node) {
    if (node != nullptr && seen.insert(node).second) pending.push_back(node);
  };
  for (const at::Tensor& output : outputs) visit(output.grad_fn().get());
  while (!pending.empty()) {
    torch::autograd::Node* const node = pending.back();
    pending.pop_back();
    for (Edge& edge : node->next_edges()) {
      const auto detour = detours.find(edge);
      if (detour == detours.end()) {
        visit(edge.function.get());
      } else {
        originals.emplace_back(&edge, std::exchange(edge, detour->second));
      }
    }
  }
  return without_gil(
      [&] { return torch::autograd::grad(outputs, stand_ins, seeds, true, false, true); });
}

// Equal for tensors whose writes are counted together, as a view's and its base's are. An inference
// tensor has 0.
uintptr_t version_counter_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  uintptr_t address = 0;
  static_assert(sizeof counter == sizeof address);
  std::memcpy(&address, static_cast<const void*>(&counter), sizeof address);
  return address;
}

void share_version_counter(const at::Tensor& tensor, const at::Tensor& source) {
  if (tensor.is_inference()) return;
  tensor.unsafeGetTensorImpl()->set_version_counter(
      source.unsafeGetTensorImpl()->version_counter());
}

}  // namespace

void bind_autograd(py::module_& module) {
  module.def("tensor_at", torch::wrap_pybind_function(&tensor_at));
  module.def("gradients_between", torch::wrap_pybind_function(&gradients_between));
  module.def("version_counter_of", &version_counter_of);
  module.def("share_version_counter", torch::wrap_pybind_function(&share_version_counter));
}

}  // namespace tarry::python
