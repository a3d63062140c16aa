#include "python/capture/constants.h"

#include <bit>

namespace tarry::python::capture {
namespace {

bool all_pairs(PyObject* a, PyObject* b, bool (*match)(PyObject*, PyObject*)) {
  if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
    if (!match(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
  }
  return true;
}

int sign_of(PyObject* number) {
  const double value = PyFloat_AsDouble(number);
  PyErr_Clear();
  return int{value > 0} - int{value < 0};
}

}  // namespace

bool is_same_constant(PyObject* value, PyObject* constant) {
  if (value == constant) return true;
  if (value == nullptr || constant == nullptr || Py_TYPE(value) != Py_TYPE(constant)) return false;
  if (PyFloat_Check(value)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(constant));
  }
  if (PyTuple_Check(value)) return all_pairs(value, constant, &is_same_constant);
  // Comparing these might call Python, through the class or through what they hold.
  if (PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE) != 0 || PyFrozenSet_Check(value) ||
      PySlice_Check(value)) {
    return false;
  }
  const py::handle a(value);
  const py::handle b(constant);
  const bool is_exact = PyUnicode_Check(value) || PyLong_Check(value) || PyBytes_Check(value);
  return a.equal(b) && (is_exact || py::repr(a).equal(py::repr(b)));
}

bool is_numeric(PyObject* constant) {
  if (!PyTuple_CheckExact(constant)) return PyFloat_Check(constant) || PyLong_CheckExact(constant);
  const py::handle items(constant);
  return std::all_of(items.begin(), items.end(), [](py::handle x) { return is_numeric(x.ptr()); });
}

bool has_same_signs(PyObject* value, PyObject* constant) {
  if (value == nullptr || Py_TYPE(value) != Py_TYPE(constant)) return false;
  return PyTuple_Check(value) ? all_pairs(value, constant, &has_same_signs)
                              : sign_of(value) == sign_of(constant);
}

}  // namespace tarry::python::capture
