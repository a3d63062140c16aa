// The entries through which Python replaces many of PyTorch's ops with one.
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/fused/adam.h"
#include "aten/fused/recurrent.h"
#include "python/bindings.h"

namespace tarry::python {

void bind_fused(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  module.def("try_fused_adam",
             torch::wrap_pybind_function([](std::array<Tensors, 5> lists, Tensors steps,
                                            std::array<double, 5> x, std::array<bool, 3> flags) {
               return aten::try_fused_step({std::move(lists), std::move(steps), x[0], x[1], x[2],
                                            x[3], x[4], flags[0], flags[1], flags[2]});
             }));

  using aten::recurrent::Cell;
  py::enum_<Cell>(module, "Cell")
      .value("lstm", Cell::Lstm)
      .value("gru", Cell::Gru)
      .value("rnn_tanh", Cell::Tanh)
      .value("rnn_relu", Cell::Relu);
  module.def(
      "try_trace_recurrent",
      torch::wrap_pybind_function([](Cell cell, at::Tensor input, Tensors first, Tensors weights,
                                     bool has_biases, int64_t layers, double dropout, bool train,
                                     bool bidirectional, bool batch_first) {
        // Recording turns autograd's threads off for its caller, but this only traces.
        const auto restore = c10::make_scope_exit([state = c10::AutogradState::get_tls_state()] {
          c10::AutogradState::set_tls_state(state);
        });
        return aten::recurrent::try_run({cell, std::move(input), std::move(first),
                                         std::move(weights), has_biases, layers, dropout, train,
                                         bidirectional, batch_first, true});
      }));
}

}  // namespace tarry::python
