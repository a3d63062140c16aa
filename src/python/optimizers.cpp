#include <pybind11/stl.h>

#include "aten/adam.h"
#include "python/bindings.h"

namespace tarry::python {

void bind_optimizers(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  module.def("try_fused_adam",
             torch::wrap_pybind_function([](std::array<Tensors, 5> lists, Tensors steps,
                                            std::array<double, 5> x, std::array<bool, 3> flags) {
               return aten::try_fused_step({std::move(lists), std::move(steps), x[0], x[1], x[2],
                                            x[3], x[4], flags[0], flags[1], flags[2]});
             }));
}

}  // namespace tarry::python
