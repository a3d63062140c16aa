#include <pybind11/stl.h>

#include "python/capture/call_tracer.h"

namespace tarry::python {

void bind_call_tracer(py::module_& module) {
  using capture::CallTracer;
  using capture::Guards;
  using capture::Place;
  capture::bind_rules(module);

  py::class_<capture::Match>(module, "Match").def_readonly("objects", &capture::Match::objects);
  py::class_<Guards, std::shared_ptr<Guards>>(module, "Guards")
      .def("check", &Guards::check)
      .def("difference", &Guards::difference);

  py::class_<CallTracer>(module, "CallTracer")
      .def(py::init<py::object>())
      .def("run", &CallTracer::run)
      .def_readonly("refusal", &CallTracer::refusal)
      .def_property_readonly("guards",
                             [](const CallTracer& self) { return self.log.value().guards; })
      .def_property_readonly("arguments",
                             [](const CallTracer& self) { return self.log.value().arguments; })
      .def_property_readonly("sees_offsets",
                             [](const CallTracer& self) { return self.log.value().sees_offsets; })
      .def_property_readonly("first_change",
                             [](const CallTracer& self) { return self.log.value().first_change; })
      .def_property_readonly(
          "python_in_backward",
          [](const CallTracer& self) { return self.operations.value().python_in_backward; })
      .def("is_constant",
           [](CallTracer& self, const py::object& value) {
             return self.rules.is_constant(value.ptr());
           })
      .def("expose",
           [](CallTracer& self, const py::object& value) {
             return or_refused([&] { return self.log.value().expose(value.ptr()); });
           })
      .def("writes", [](const CallTracer& self) {
        py::list writes;
        for (const auto& [holder, location, value, step] : self.log.value().writes) {
          const char* const kind = location.place == Place::Gradient ? "gradient"
                                   : location.place == Place::Field  ? "attribute"
                                                                     : "item";
          const py::object key = location.key ? location.key : py::str("cell_contents");
          writes.append(py::make_tuple(kind, holder, key, value ? value : py::none()));
        }
        return writes;
      });
}

}  // namespace tarry::python
