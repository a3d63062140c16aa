// The places in an object that a guard can read without running any Python.
#pragma once

#include <optional>
#include <span>

#include "python/bindings.h"

namespace tarry::python::capture {

enum class Place : uint8_t {
  Item,         // of a dictionary, by the constant `key`
  ItemOfClass,  // of a dictionary, by the class that is the node `index`
  Index,        // of a list or a tuple
  Element,      // the `index`th of those that a `Count` has just listed
  Field,        // of a C structure, at the offset `index`
  Variables,    // an instance's dictionary
  ThreadVariables,
  Gradient,
  Referent,
  ContextValue,
  Order,      // the keys of an OrderedDict, as a tuple
  MaxLength,  // of a deque
  // These expect the number `index`.
  Length,
  Count,  // of a container's elements. A dictionary's are its keys and values in turn.
  Address,
  DictionaryVersion,
  ClassVersion,
  Definition,  // of a C function
  Thread,
  IsSet,  // of a context variable, whose value is otherwise its default
};

struct Location {
  Place place;
  Py_ssize_t index = 0;
  py::object key;  // for an index, that again; for a field or an element, its name if it has one
  Py_hash_t hash = 0;  // of an item's key, since computing that may run Python
};

inline py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

inline Location field_at(size_t offset, const char* name) {
  return {Place::Field, static_cast<Py_ssize_t>(offset), py::str(name)};
}

// An attribute of a top-level module of the standard library, which is kept for good. An ordinary
// import would go through the builtins of the function that is being traced.
PyObject* standard(const char* module, const char* name);
inline PyTypeObject* standard_type(const char* module, const char* name) {
  return reinterpret_cast<PyTypeObject*>(standard(module, name));
}

// What lies there now, or null. `elements` are the holder's, if the place is an element.
py::object load(PyObject* holder, const Location& location,
                std::span<PyObject* const> elements = {});
// The number that a place has now, if it is one of those that expect one.
Py_ssize_t measure(PyObject* holder, Place place);
// Whether it is a builtin container, or derives from one.
bool is_container(PyObject* object);
// Where a container has state besides its elements: a deque's `maxlen`, or a `default_factory`.
std::optional<Location> setting_of(PyObject* container);
// Replaces `elements` with a container's, which it keeps alive. Runs no Python.
void list_elements(PyObject* container, std::vector<PyObject*>& elements);

}  // namespace tarry::python::capture
