// Applies aten/record/recovery.h to an optimizer's state, which is made of Python's containers.
#include "aten/record/recovery.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "python/bindings.h"
#include "trace/job.h"

namespace tarry::python {
namespace {

bool holds_a_lost_tensor(const py::handle& value) {
  if (THPVariable_Check(value.ptr())) return aten::is_lost(THPVariable_Unpack(value.ptr()));
  if (py::isinstance<py::dict>(value)) return holds_a_lost_tensor(py::list(value.attr("values")()));
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value)) return false;
  return std::any_of(value.begin(), value.end(), holds_a_lost_tensor);
}

}  // namespace

void bind_recovery(py::module_& module) {
  module.def("failures", [] { return trace::Job::failures.load(); });
  module.def("forget_lost_state", [](const py::object& state) {
    for (const py::handle parameter : py::list(state)) {
      if (holds_a_lost_tensor(state[parameter])) state.attr("pop")(parameter);
    }
  });
}

}  // namespace tarry::python
