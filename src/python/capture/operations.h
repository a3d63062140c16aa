// What each of Python's operations reads and writes. Every method is called just before the
// operation happens, and notes its accesses in the log. Python code that the operation goes on to
// call, such as a property, is traced by itself.
#pragma once

#include "python/capture/access_log.h"

namespace tarry::python::capture {

using Operands = std::span<PyObject* const>;

// What becomes of the results of an operation's callees, and of its own.
struct Outcome {
  Use callee_results = Use::None;  // what C code may do with what Python functions return to it
  bool is_cached = false;          // its result is an old object, from a guarded cache
};

class Operations {
 public:
  // More deeply nested containers or wrappers are refused.
  static constexpr int kMaxDepth = 64;

  Operations(Rules& rules, AccessLog& log) : rules_(rules), log_(log) {}

  // operations.cpp
  void use(PyObject* object, Use how, int depth = 0);
  Outcome use_all(const Rule& rule, Operands operands);
  Outcome load_item(PyObject* container, PyObject* key);
  Outcome store_item(PyObject* container, PyObject* key, PyObject* value);
  void load_global(PyObject* globals, PyObject* builtins, PyObject* name);
  void import(PyObject* globals, PyObject* builtins, PyObject* name, PyObject* level);

  // attributes.cpp
  void load_attribute(PyObject* object, PyObject* name);
  void load_inherited(PyObject* after, PyObject* object, PyObject* name);
  // A null `value` deletes it.
  void store_attribute(PyObject* object, PyObject* name, PyObject* value);

  // calls.cpp. The values of keyword arguments come last among the `operands`.
  Outcome call(PyObject* callable, Operands operands, int depth = 0);

  // Where the call first put Python into a backward pass, as a custom autograd function does.
  std::optional<trace::Site> python_in_backward;
  // Is given the roots of each backward pass, and whether that keeps the graph.
  std::function<void(PyObject*, bool)> on_backward;

 private:
  // Refuses an object whose state the call may not see. Gives its node.
  int touch(PyObject* object);
  void use_referents(PyObject* wrapper, Use how, int depth);
  void require_pure(PyObject* callable);

  void load_from_constant(PyObject* constant, PyObject* name);
  // These give whether the attribute is there.
  bool get_with(PyObject* getter, PyObject* object, PyObject* name);
  bool get_generic(PyObject* object, PyObject* name, Place variables);
  bool get_from_class(PyObject* type, PyObject* name);
  void get_through(PyObject* attribute, PyTypeObject* owner, PyObject* object, PyObject* name);
  void get_field(PyObject* descriptor, PyObject* object, PyObject* name);
  void set_with(PyObject* setter, PyObject* object, PyObject* name, PyObject* value);
  void set_field(PyObject* descriptor, PyObject* object, PyObject* value);
  void reduce(PyObject* object);
  py::object variables_of(PyObject* object, Place place);

  // Guards which C method it is, and gives the object that it is bound to.
  py::object read_receiver(PyObject* method);
  Outcome call_with(PyObject* callable, PyObject* first, Operands rest, int depth);
  Outcome call_partial(PyObject* partial, Operands operands, int depth);
  Outcome call_cached(PyObject* wrapper, Operands operands);
  Outcome apply(const Rule& rule, PyObject* callable, Operands operands);

  Rules& rules_;
  AccessLog& log_;
};

// For a lookup in a class.
PyObject* interned(const char* name);

}  // namespace tarry::python::capture
