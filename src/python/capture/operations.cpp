#include "python/capture/operations.h"

#include <torch/csrc/autograd/python_variable.h>

#include "ir/text.h"

namespace tarry::python::capture {
namespace {

bool is_deep(Use use) { return use == Use::Deep || use == Use::Hashed || use == Use::Called; }

// A tensor's index may be any sequence, whose methods then give lists to C code.
Outcome outcome_of_indexing(PyObject* container) {
  return {THPVariable_Check(container) ? Use::Deep : Use::None};
}

}  // namespace

PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }

int Operations::touch(PyObject* object) {
  const int node = log_.node_of(object);
  const Kind kind = rules_.kind_of(Py_TYPE(object));
  if (kind == Kind::Forbidden || (kind == Kind::Opaque && node != AccessLog::kNotOld)) {
    const std::string name = node == AccessLog::kNotOld ? "" : '`' + log_.name_of(node) + "`, ";
    refuse_here(concat("it uses ", name, "a ",
                       rules_.name_of(reinterpret_cast<PyObject*>(Py_TYPE(object))),
                       " whose state no guard can see,"));
  }
  if (node != AccessLog::kNotOld && THPVariable_Check(object)) log_.read_tensor(node);
  return node;
}

void Operations::use(PyObject* object, Use how, int depth) {
  if (how == Use::None || object == nullptr) return;
  log_.spend(1);
  if (how == Use::Called) require_pure(object);
  if (rules_.is_constant(object)) return;
  if (how == Use::Constant) refuse_here("it calls code that `torch.compile` has wrapped");
  if (how == Use::Type) return static_cast<void>(log_.node_of(object));
  if (depth > kMaxDepth) refuse_here("it uses containers that are nested too deeply");
  if (how == Use::Mapping) how = PyDict_Check(object) ? Use::Contents : Use::Deep;
  if (how == Use::Called) how = Use::Hashed;

  const int node = touch(object);
  const bool is_old = node != AccessLog::kNotOld;
  if (how == Use::Address) {
    if (is_old) log_.read_measure(node, Place::Address);
  } else if (is_container(object)) {
    if (is_old) how == Use::Length ? log_.read_length(node) : log_.read_contents(node);
    // C code copies and prints a container's setting, and calls a `default_factory`.
    if (const std::optional<Location> setting = setting_of(object); setting && how != Use::Length)
      use(log_.read(object, *setting).ptr(), Use::Called, depth + 1);
    if (!is_deep(how)) return;
    const py::list elements;
    std::vector<PyObject*> listed;
    list_elements(object, listed);
    // Python runs as a class is first met, and another thread may then empty the container.
    for (PyObject* const each : listed) PyList_Append(elements.ptr(), each);
    for (const py::handle each : elements) use(each.ptr(), how, depth + 1);
  } else if (PyContextVar_CheckExact(object)) {
    log_.read(object, {Place::ContextValue});
    if (is_old) log_.read_measure(node, Place::IsSet);
    if (is_deep(how)) use_referents(object, how, depth);
  } else if (PyWeakref_CheckRef(object)) {
    const py::object referent = log_.read(object, {Place::Referent});
    if (is_deep(how)) use(referent.ptr(), how, depth + 1);
  } else if (is_deep(how) && !THPVariable_Check(object) && !PyType_Check(object)) {
    if (is_old && how == Use::Hashed) log_.read_measure(node, Place::Address);
    use_referents(object, how, depth);
  }
}

// C code sees through a view, an iterator or a method of a container, as in `map(table.get, keys)`.
// It also compares or prints the insides of such objects as namespaces and partial functions.
void Operations::use_referents(PyObject* wrapper, Use how, int depth) {
  for (const py::handle name :
       rules_.objects.attr("attributes_seen_by_c")(py::type::handle_of(wrapper))) {
    load_attribute(wrapper, name.ptr());
    const auto part =
        py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(wrapper, name.ptr()));
    if (!part) throw py::error_already_set();
    use(part.ptr(), how, depth + 1);
  }
  if (PyCFunction_Check(wrapper)) use(read_receiver(wrapper).ptr(), how, depth + 1);
  for (const py::handle part : rules_.objects.attr("wrapped_by")(py::handle(wrapper)))
    use(part.ptr(), how, depth + 1);
}

Outcome Operations::use_all(const Rule& rule, Operands operands) {
  Outcome outcome;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Use how = rule.use_of(i);
    use(operands[i], how);
    if (how == Use::Hashed || how == Use::Called) outcome.callee_results = Use::Hashed;
    const bool looks_inside = how == Use::Contents || how == Use::Deep || how == Use::Mapping;
    if (looks_inside && outcome.callee_results == Use::None) outcome.callee_results = Use::Deep;
  }
  return outcome;
}

Outcome Operations::load_item(PyObject* container, PyObject* key) {
  const int node = touch(container);
  use(key, Use::Deep);
  if (PyDict_Check(container)) {
    const bool is_there = static_cast<bool>(log_.read_item(container, key, true));
    // A defaultdict is about to add the key.
    if (!is_there && setting_of(container)) use(container, Use::Contents);
  } else if (node != AccessLog::kNotOld && (PyList_Check(container) || PyTuple_Check(container)) &&
             PyLong_CheckExact(key)) {
    const Py_ssize_t index = PyNumber_AsSsize_t(key, nullptr);
    log_.read(container, {Place::Index, index, py::reinterpret_borrow<py::object>(key)});
  } else {
    use(container, Use::Contents);
  }
  return outcome_of_indexing(container);
}

Outcome Operations::store_item(PyObject* container, PyObject* key, PyObject* value) {
  touch(container);
  use(key, Use::Deep);
  if (PyDict_Check(container)) {
    log_.write_item(container, key, value);
  } else {
    use(container, Use::Contents);
    if (THPVariable_Check(container)) use(value, Use::Deep);
    if (PySlice_Check(key)) use(value, Use::Contents);
  }
  return outcome_of_indexing(container);
}

void Operations::load_global(PyObject* globals, PyObject* builtins, PyObject* name) {
  if (!PyDict_CheckExact(globals) || !PyDict_CheckExact(builtins))
    refuse_here("its globals are no plain dictionary");
  if (!log_.read_item(globals, name)) log_.read_item(builtins, name);
}

void Operations::import(PyObject* globals, PyObject* builtins, PyObject* name, PyObject* level) {
  static PyObject* const importer = interned("__import__");
  static PyObject* const specification = interned("__spec__");
  static PyObject* const package = interned("__package__");
  if (const py::object function = log_.read_item(builtins, importer);
      !function || !PyCFunction_Check(function.ptr()))
    refuse_here("it imports with a replaced `__import__`");
  PyObject* const modules = PyImport_GetModuleDict();
  log_.add_kept(modules, "sys.modules");
  // A relative import compares the package with the parent that this names.
  log_.read_item(globals, specification);
  const py::object within = log_.read_item(globals, package);
  const py::object names = rules_.bytecode.attr("modules_imported_by")(
      py::handle(name), py::handle(level), within ? within : py::none());
  for (const py::handle each : names) {
    if (!log_.read_item(modules, each.ptr()))
      refuse_here(concat("it imports ", each.cast<std::string>(), ", which is not loaded,"));
  }
}

}  // namespace tarry::python::capture
