#include <torch/csrc/utils/pybind.h>

#include "aten/distributed/collective.h"
#include "aten/distributed/process_group.h"
#include "python/bindings.h"

namespace tarry::python {

void bind_process_group(py::module_& module) {
  aten::register_ddp_timer();
  module.def("process_group", &aten::make_process_group);
  module.def("finish_collectives", [] { without_gil(aten::finish_collectives); });
}

}  // namespace tarry::python
