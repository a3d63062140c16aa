// What a replay needs to run an optimizer's step dry, and to take that back.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>

#include "aten/replay/recorded_call.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

using aten::StepScalars;
using Tensors = std::vector<at::Tensor>;

// These two save and restore an optimizer's CPU tensors, which are dense.
py::bytes host_bytes(const Tensors& tensors) {
  std::string bytes;
  for (const at::Tensor& x : tensors)
    bytes.append(static_cast<const char*>(x.const_data_ptr()), x.nbytes());
  return bytes;
}

void set_host_bytes(const Tensors& tensors, std::string_view bytes) {
  for (const at::Tensor& x : tensors)
    bytes.remove_prefix(bytes.copy(static_cast<char*>(x.mutable_data_ptr()), x.nbytes()));
}

// Gives each tensor the corresponding gradient, and returns those that they had.
using Gradients = std::vector<std::optional<at::Tensor>>;
Gradients swap_gradients(const Tensors& tensors, Gradients gradients) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::Tensor old =
        std::exchange(tensors[i].mutable_grad(), gradients.at(i).value_or(at::Tensor()));
    gradients[i] = old.defined() ? std::optional(std::move(old)) : std::nullopt;
  }
  return gradients;
}

// If `step` is one of the fused Adam, gives the next, and adds 1 to the `counters`. That op's only
// scalars that change are its counts of steps, which are filled in before it.
std::optional<StepScalars> next_adam_step(StepScalars step, const Tensors& counters) {
  auto scalar = step.scalars.begin();
  for (const trace::SignatureRef& op : step.ops) {
    if (op->name() == "aten::fill_") {
      *scalar =
          std::bit_cast<int64_t>(double{static_cast<float>(std::bit_cast<double>(*scalar)) + 1});
    } else if (!op->name().starts_with("aten::_fused_adam")) {
      return {};
    }
    scalar += op->scalar_count;
  }
  for (const at::Tensor& counter : counters) {
    *counter.mutable_data_ptr<float>() += 1;
    counter.unsafeGetTensorImpl()->bump_version();
  }
  return step;
}

}  // namespace

void bind_optimizer_steps(py::module_& module) {
  py::class_<StepScalars>(module, "StepScalars")
      .def("next_adam_step", &next_adam_step)
      .def_readonly("ran_before_failure", &StepScalars::ran_before_failure);
  module.def("host_bytes", &host_bytes);
  module.def("set_host_bytes", &set_host_bytes);
  module.def("swap_gradients", &swap_gradients);
}

}  // namespace tarry::python
