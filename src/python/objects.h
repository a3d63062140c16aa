// Python objects that C++ may let go of on any thread.
#pragma once

#include "python/bindings.h"

namespace tarry::python {

inline std::shared_ptr<PyObject> hold(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

}  // namespace tarry::python
