// Attribute lookups, step by step as CPython makes them. A class's part of one needs no read, since
// the class's version is guarded.
#include <structmember.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ir/text.h"
#include "python/capture/operations.h"
#include "python/cpython.h"

namespace tarry::python::capture {
namespace {

using cpython::find_in_class;

bool is_named(PyObject* name, const char* text) {
  return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

// The C function behind a method such as `object.__getattribute__`, or null.
const void* slot_behind(PyObject* method) {
  return Py_IS_TYPE(method, &PyWrapperDescr_Type)
             ? reinterpret_cast<PyWrapperDescrObject*>(method)->d_wrapped
             : nullptr;
}

template <class Function>
bool is_slot(const void* slot, Function function) {
  return slot == reinterpret_cast<const void*>(function);
}

bool is_c_field(PyObject* descriptor) {
  static PyTypeObject* const named_element = standard_type("collections", "_tuplegetter");
  return Py_IS_TYPE(descriptor, &PyGetSetDescr_Type) ||
         Py_IS_TYPE(descriptor, &PyMemberDescr_Type) || Py_IS_TYPE(descriptor, named_element);
}

PyTypeObject* thread_local_type() {
  static PyTypeObject* const type = standard_type("_thread", "_local");
  return type;
}

// Where a C descriptor finds an object in its owner, if that is all that it does.
std::optional<Location> field_behind(PyObject* descriptor, PyObject* object, PyObject* name) {
  const auto at = [&](Py_ssize_t offset) {
    return Location{Place::Field, offset, py::reinterpret_borrow<py::object>(name)};
  };
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
    if (member.type == T_OBJECT || member.type == T_OBJECT_EX) return at(member.offset);
  } else if (PyCell_Check(object)) {
    return at(offsetof(PyCellObject, ob_ref));
  } else if (PyFunction_Check(object)) {
    if (is_named(name, "__code__")) return at(offsetof(PyFunctionObject, func_code));
    if (is_named(name, "__name__")) return at(offsetof(PyFunctionObject, func_name));
    if (is_named(name, "__qualname__")) return at(offsetof(PyFunctionObject, func_qualname));
    if (is_named(name, "__defaults__")) return at(offsetof(PyFunctionObject, func_defaults));
    if (is_named(name, "__kwdefaults__")) return at(offsetof(PyFunctionObject, func_kwdefaults));
    // The getter first turns a tuple of them into a dictionary.
    if (is_named(name, "__annotations__") && py::hasattr(object, name))
      return at(offsetof(PyFunctionObject, func_annotations));
  }
  return {};
}

bool has_variables(PyTypeObject* type) {
  return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT) != 0;
}

std::string text(PyObject* name) { return py::repr(name).cast<std::string>(); }

}  // namespace

void Operations::load_attribute(PyObject* object, PyObject* name) {
  static PyObject* const getattribute = interned("__getattribute__");
  static PyObject* const getattr = interned("__getattr__");
  if (!PyUnicode_CheckExact(name))
    refuse_here("it names an attribute with something other than a str");
  if (rules_.is_constant(object)) return load_from_constant(object, name);
  touch(object);
  if (get_with(find_in_class(Py_TYPE(object), getattribute), object, name)) return;
  PyObject* const fallback = find_in_class(Py_TYPE(object), getattr);
  if (fallback != nullptr && !PyFunction_Check(fallback)) call(fallback, std::array{object, name});
}

// An op or its namespace can be given attributes, and an alias like `list[int]` shows its class's.
void Operations::load_from_constant(PyObject* constant, PyObject* name) {
  if (Py_IS_TYPE(constant, &Py_GenericAliasType)) {
    load_attribute(py::getattr(constant, "__origin__").ptr(), name);
  } else if (!PyType_Check(constant) && has_variables(Py_TYPE(constant))) {
    const py::object variables = load(constant, {Place::Variables});
    log_.add_held(variables, rules_.name_of(constant));
    log_.read_item(variables.ptr(), name);
  }
}

bool Operations::get_with(PyObject* getter, PyObject* object, PyObject* name) {
  static PyObject* const getattr = interned("__getattr__");
  static PyObject* const specification = interned("__spec__");
  if (PyFunction_Check(getter)) return false;
  const void* const slot = slot_behind(getter);
  if (is_slot(slot, PyObject_GenericGetAttr)) return get_generic(object, name, Place::Variables);
  if (is_slot(slot, thread_local_type()->tp_getattro))
    return get_generic(object, name, Place::ThreadVariables);
  // pybind11's metaclass has a getter of its own, which reads the same.
  if (PyType_Check(object)) return get_from_class(object, name);
  if (is_slot(slot, PyModule_Type.tp_getattro)) {
    if (get_generic(object, name, Place::Variables)) return true;
    const py::object variables = variables_of(object, Place::Variables);
    // From 3.13 the error's message asks this where the module lies.
    log_.read_item(variables.ptr(), specification);
    const py::object fallback = log_.read_item(variables.ptr(), getattr);
    if (fallback) call(fallback.ptr(), std::array{name});
  } else if (is_slot(slot, PySuper_Type.tp_getattro)) {
    const auto field = [&](const char* field_name) {
      return py::reinterpret_steal<py::object>(
          PyObject_GenericGetAttr(object, py::str(field_name).ptr()));
    };
    load_inherited(field("__thisclass__").ptr(), field("__self__").ptr(), name);
  } else if (is_slot(slot, PyMethod_Type.tp_getattro)) {
    if (get_generic(object, name, Place::Variables)) return true;
    load_attribute(PyMethod_GET_FUNCTION(object), name);
  } else if (log_.is_old(object)) {
    refuse_here(
        concat("C code looks up the attributes of `", log_.name_of(log_.node_of(object)), '`'));
  }
  return false;
}

// Null if it has none, or if the call made the object. An old dictionary can become that of a new
// object only through `__dict__`, which is refused.
py::object Operations::variables_of(PyObject* object, Place place) {
  if (!log_.is_old(object)) return {};
  if (place == Place::ThreadVariables) {
    log_.read_measure(log_.node_of(object), Place::Thread);
  } else if (!has_variables(Py_TYPE(object))) {
    return {};
  }
  return log_.read(object, {place});
}

bool Operations::get_generic(PyObject* object, PyObject* name, Place variables) {
  if (variables == Place::ThreadVariables && is_named(name, "__dict__")) {
    variables_of(object, variables);
    return true;
  }
  PyObject* const attribute = find_in_class(Py_TYPE(object), name);
  const bool comes_first = attribute != nullptr && Py_TYPE(attribute)->tp_descr_get != nullptr &&
                           PyDescr_IsData(attribute) != 0;
  if (const py::object own = comes_first ? py::object() : variables_of(object, variables);
      own && log_.read_item(own.ptr(), name)) {
    return true;
  }
  if (attribute != nullptr) get_through(attribute, Py_TYPE(object), object, name);
  // A descriptor may raise AttributeError.
  return attribute != nullptr && !comes_first;
}

bool Operations::get_from_class(PyObject* type, PyObject* name) {
  auto* const self = reinterpret_cast<PyTypeObject*>(type);
  PyObject* const of_metaclass = find_in_class(Py_TYPE(type), name);
  PyObject* const own = find_in_class(self, name);
  if (own != nullptr) get_through(own, self, nullptr, name);
  if (of_metaclass == nullptr) return own != nullptr;
  if (!is_c_field(of_metaclass)) {
    get_through(of_metaclass, Py_TYPE(type), type, name);
  } else if (is_named(name, "__dict__")) {
    log_.add_kept(self->tp_dict, rules_.name_of(type) + ".__dict__");
    use(self->tp_dict, Use::Contents);
  }
  return true;
}

// `attribute` was found in the class `owner`. `object` is null if it was looked up on the class.
void Operations::get_through(PyObject* attribute, PyTypeObject* owner, PyObject* object,
                             PyObject* name) {
  if (PyFunction_Check(attribute)) return;
  if (is_c_field(attribute)) {
    if (object != nullptr) get_field(attribute, object, name);
    return;
  }
  if (rules_.is_constant(attribute)) return;
  log_.add_kept(attribute, concat(owner->tp_name, '.', py::handle(name).cast<std::string>()));
  const auto read_field = [&](const char* field) {
    const py::str field_name(field);
    PyObject* const descriptor = find_in_class(Py_TYPE(attribute), field_name.ptr());
    const std::optional<Location> location = field_behind(descriptor, attribute, field_name.ptr());
    if (!location) refuse_here(concat("the descriptor ", text(name), " is of an unknown kind"));
    return log_.read(attribute, *location);
  };
  static PyObject* const get = interned("__get__");
  PyObject* const binder = find_in_class(Py_TYPE(attribute), get);
  if (binder == nullptr || PyFunction_Check(binder)) return;
  if (PyObject_TypeCheck(attribute, &PyProperty_Type) != 0) {
    const py::object getter = read_field("fget");
    if (object != nullptr && getter && !PyFunction_Check(getter.ptr()))
      call(getter.ptr(), std::array{object});
  } else if (PyObject_TypeCheck(attribute, &PyStaticMethod_Type) != 0 ||
             PyObject_TypeCheck(attribute, &PyClassMethod_Type) != 0) {
    read_field("__func__");
  } else {
    touch(attribute);
  }
}

void Operations::get_field(PyObject* descriptor, PyObject* object, PyObject* name) {
  if (is_named(name, "__class__")) return;
  if (is_named(name, "__dict__")) {
    variables_of(object, Place::Variables);
    return;
  }
  // The caller may be handling an exception of its own.
  if (is_named(name, "__context__")) refuse_here("it reads an exception's context");
  const std::optional<Location> field = field_behind(descriptor, object, name);
  if (THPVariable_Check(object) && !field) {
    if (is_named(name, "grad")) {
      log_.read(object, {Place::Gradient});
    } else if (!rules_.is_pure_field(descriptor)) {
      refuse_here(concat("it reads a tensor's ", text(name)));
    }
  } else if (!log_.is_old(object)) {
    return;
  } else if (field) {
    log_.read(object, *field);
  } else if (PyTuple_Check(object)) {
    use(object, Use::Contents);
  } else {
    refuse_here(
        concat("no guard can read ", text(name), " of `", log_.name_of(log_.node_of(object)), '`'));
  }
}

void Operations::reduce(PyObject* object) {
  const py::handle type = py::type::handle_of(object);
  if (!rules_.objects.attr("has_only_variables")(type).cast<bool>())
    refuse_here(concat("it copies a ", rules_.name_of(type.ptr())));
  for (const char* const name : {"__reduce__", "__getstate__"})
    load_attribute(object, py::str(name).ptr());
  use(variables_of(object, Place::Variables).ptr(), Use::Contents);
}

void Operations::load_inherited(PyObject* after, PyObject* object, PyObject* name) {
  if (!PyType_Check(after) || object == Py_None) return;
  touch(object);
  auto* const start = reinterpret_cast<PyTypeObject*>(after);
  const bool is_class =
      PyType_Check(object) && PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(object), start) != 0;
  PyTypeObject* const type = is_class ? reinterpret_cast<PyTypeObject*>(object) : Py_TYPE(object);
  bool is_past = false;
  for (const py::handle base : py::handle(type->tp_mro)) {
    if (!std::exchange(is_past, is_past || base.ptr() == after)) continue;
    const py::object variables = base.attr("__dict__");
    if (variables.contains(py::handle(name)))
      return get_through(py::object(variables[py::handle(name)]).ptr(), type,
                         is_class ? nullptr : object, name);
  }
}

void Operations::store_attribute(PyObject* object, PyObject* name, PyObject* value) {
  static PyObject* const setattr = interned("__setattr__");
  static PyObject* const delattr = interned("__delattr__");
  PyObject* const setter = find_in_class(Py_TYPE(object), value != nullptr ? setattr : delattr);
  touch(object);
  if (PyFunction_Check(setter)) return;
  const std::array operands{object, name, value};
  call(setter, std::span(operands).first(value != nullptr ? 3 : 2));
}

// A torch function mode, such as that of `torch.set_default_device`, sets a gradient this way.
void Operations::set_field(PyObject* descriptor, PyObject* object, PyObject* value) {
  static PyObject* const setter = find_in_class(&PyBaseObject_Type, interned("__setattr__"));
  PyObject* const name = PyDescr_NAME(descriptor);
  if (find_in_class(Py_TYPE(object), name) != descriptor)
    refuse_here(concat("it sets ", text(name), " through a base class's descriptor"));
  set_with(setter, object, name, value);
}

void Operations::set_with(PyObject* setter, PyObject* object, PyObject* name, PyObject* value) {
  const int node = touch(object);
  const auto refuse = [&] {
    const std::string owner = node != AccessLog::kNotOld ? '`' + log_.name_of(node) + '`'
                                                         : concat("a ", Py_TYPE(object)->tp_name);
    refuse_here(concat("it changes ", text(name), " of ", owner));
  };
  if (!PyUnicode_CheckExact(name) || PyType_Check(object) || rules_.is_constant(object) ||
      is_named(name, "__dict__") || is_named(name, "__class__")) {
    refuse();
  }
  const void* const slot = slot_behind(setter);
  const bool is_thread_local = is_slot(slot, thread_local_type()->tp_setattro);
  if (!is_thread_local && !is_slot(slot, PyObject_GenericSetAttr)) refuse();

  PyObject* const attribute = find_in_class(Py_TYPE(object), name);
  if (attribute == nullptr || PyDescr_IsData(attribute) == 0) {
    const py::object own =
        variables_of(object, is_thread_local ? Place::ThreadVariables : Place::Variables);
    if (own)
      value != nullptr ? log_.write_item(own.ptr(), name, value) : use(own.ptr(), Use::Contents);
  } else if (!is_c_field(attribute)) {
    log_.add_kept(attribute, text(name));
    if (!rules_.objects.attr("sets_in_python")(py::handle(attribute)).cast<bool>()) refuse();
  } else if (THPVariable_Check(object) && Py_IS_TYPE(attribute, &PyGetSetDescr_Type)) {
    use(value, Use::Deep);
    if (is_named(name, "grad"))
      return log_.write(object, {Place::Gradient}, value == Py_None ? nullptr : value);
    // The end of the call shows whether an old tensor has changed.
    if (!rules_.is_pure_field(attribute)) refuse();
  } else if (node != AccessLog::kNotOld) {
    const std::optional<Location> field = field_behind(attribute, object, name);
    if (!field || value == nullptr) refuse();
    log_.write(object, *field, value);
  } else if (Py_IS_TYPE(attribute, &PyGetSetDescr_Type)) {
    use(value, Use::Deep);
  }
}

}  // namespace tarry::python::capture
