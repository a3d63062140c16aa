#include "python/capture/locations.h"

#include <structmember.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/cpython.h"

namespace tarry::python::capture {
namespace {

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

PyTypeObject* deque_type() {
  static PyTypeObject* const type = standard_type("collections", "deque");
  return type;
}

// The container's type without the methods of any subclass, or null.
PyTypeObject* builtin_type_of(PyObject* object) {
  if (PyDict_Check(object)) return &PyDict_Type;
  if (PyList_Check(object)) return &PyList_Type;
  if (PyTuple_Check(object)) return &PyTuple_Type;
  for (PyTypeObject* const type : {&PySet_Type, &PyFrozenSet_Type, deque_type()}) {
    if (PyObject_TypeCheck(object, type) != 0) return type;
  }
  return nullptr;
}

}  // namespace

PyObject* standard(const char* module, const char* name) {
  const py::object imported =
      checked(PyImport_ImportModuleLevel(module, nullptr, nullptr, nullptr, 0));
  return py::getattr(imported, name).release().ptr();
}

py::object load(PyObject* holder, const Location& location, std::span<PyObject* const> elements) {
  switch (location.place) {
    case Place::Item:
    case Place::ItemOfClass:
      return borrowed(cpython::item_of(holder, location.key.ptr(), location.hash));
    case Place::Index: {
      const Py_ssize_t index = location.index + (location.index < 0 ? Py_SIZE(holder) : 0);
      const bool is_inside = index >= 0 && index < Py_SIZE(holder);
      return borrowed(is_inside ? PySequence_Fast_GET_ITEM(holder, index) : nullptr);
    }
    case Place::Element: return borrowed(elements[location.index]);
    case Place::Field: return borrowed(cpython::field_of(holder, location.index));
    case Place::Variables: return checked(PyObject_GenericGetDict(holder, nullptr));
    case Place::ThreadVariables: return py::handle(holder).attr("__dict__");
    case Place::Gradient: {
      const auto* meta = torch::autograd::impl::get_autograd_meta(THPVariable_Unpack(holder));
      const bool has_one = meta != nullptr && meta->grad_.defined();
      return has_one ? checked(THPVariable_Wrap(meta->grad_)) : py::object();
    }
    case Place::Referent: return borrowed(cpython::referent_of(holder));
    case Place::ContextValue: {
      PyObject* value = nullptr;
      if (PyContextVar_Get(holder, nullptr, &value) < 0) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(value);
    }
    case Place::Order: return py::tuple(checked(PyODict_Type.tp_iter(holder)));
    case Place::MaxLength: {
      // A subclass may have an attribute of this name, which C code ignores.
      static PyObject* const getter = cpython::find_in_class(deque_type(), location.key.ptr());
      return checked(Py_TYPE(getter)->tp_descr_get(getter, holder, nullptr));
    }
    default: throw std::logic_error("This place has a number, and no object");
  }
}

Py_ssize_t measure(PyObject* holder, Place place) {
  switch (place) {
    case Place::Length:
      return PyDict_Check(holder) ? PyDict_GET_SIZE(holder)
                                  : builtin_type_of(holder)->tp_as_sequence->sq_length(holder);
    case Place::Address: return reinterpret_cast<Py_ssize_t>(holder);
    case Place::DictionaryVersion: return static_cast<Py_ssize_t>(cpython::version_of(holder));
    case Place::ClassVersion: return reinterpret_cast<PyTypeObject*>(holder)->tp_version_tag;
    case Place::Definition:
      return reinterpret_cast<Py_ssize_t>(reinterpret_cast<PyCFunctionObject*>(holder)->m_ml);
    case Place::Thread: return static_cast<Py_ssize_t>(PyThreadState_GetID(PyThreadState_Get()));
    case Place::IsSet: {
      // An unset variable gives the fallback that it is passed, which here is the variable itself.
      PyObject* value = nullptr;
      if (PyContextVar_Get(holder, holder, &value) < 0) throw py::error_already_set();
      return Py_ssize_t{checked(value).ptr() != holder};
    }
    default: throw std::logic_error("This place has an object, and no number");
  }
}

bool is_container(PyObject* object) { return builtin_type_of(object) != nullptr; }

std::optional<Location> setting_of(PyObject* container) {
  static PyTypeObject* const default_dictionary = standard_type("collections", "defaultdict");
  if (PyObject_TypeCheck(container, default_dictionary) != 0) {
    const PyMemberDef& factory = default_dictionary->tp_members[0];
    return field_at(factory.offset, factory.name);
  }
  if (PyObject_TypeCheck(container, deque_type()) == 0) return {};
  return Location{Place::MaxLength, 0, py::str("maxlen")};
}

void list_elements(PyObject* container, std::vector<PyObject*>& elements) {
  elements.clear();
  if (PyDict_Check(container)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(container, &place, &key, &value) != 0;)
      elements.insert(elements.end(), {key, value});
  } else if (PyList_Check(container) || PyTuple_Check(container)) {
    PyObject** const first = PySequence_Fast_ITEMS(container);
    elements.assign(first, first + Py_SIZE(container));
  } else {
    for (const py::handle each : checked(builtin_type_of(container)->tp_iter(container)))
      elements.push_back(each.ptr());
  }
}

}  // namespace tarry::python::capture
