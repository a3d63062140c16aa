// All that Tarry reads of CPython's own structures, as releases 3.11 to 3.13 lay them out. Later
// releases find source lines through the public API, and trace no call.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#if PY_MINOR_VERSION <= 13 && !defined(Py_GIL_DISABLED)
#define TARRY_KNOWS_CPYTHON 1
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#else
#define TARRY_KNOWS_CPYTHON 0
#endif

namespace tarry::python::cpython {

#if TARRY_KNOWS_CPYTHON

#if PY_MINOR_VERSION < 13
inline _PyInterpreterFrame* running_frame(const PyThreadState& thread) {
  return thread.cframe->current_frame;
}
inline const void* code_in(const _PyInterpreterFrame& frame) { return frame.f_code; }
#else
inline _PyInterpreterFrame* running_frame(const PyThreadState& thread) {
  return thread.current_frame;
}
inline const void* code_in(const _PyInterpreterFrame& frame) { return frame.f_executable; }
#endif

inline PyObject* function_of(PyFrameObject* frame) {
#if PY_MINOR_VERSION < 12
  return reinterpret_cast<PyObject*>(frame->f_frame->f_func);
#else
  return frame->f_frame->f_funcobj;
#endif
}

// The frame's variables and cells, and after them its stack.
inline PyObject** slots_of(PyFrameObject* frame) { return frame->f_frame->localsplus; }

// Makes a frame call the trace function before each instruction, in place of each line.
inline bool trace_instructions(PyFrameObject* frame) {
  frame->f_trace_lines = 0;
  // From 3.13 the setter acts only on a frame that has a trace function of its own.
  PyObject* const own = std::exchange(frame->f_trace, Py_None);
  const int status =
      PyObject_SetAttrString(reinterpret_cast<PyObject*>(frame), "f_trace_opcodes", Py_True);
  frame->f_trace = own;
  return status == 0;
}

// The setter would also stop the events of other frames that run the same code.
inline void trace_lines(PyFrameObject* frame) {
  frame->f_trace_lines = 1;
  frame->f_trace_opcodes = 0;
}

inline const uint64_t* address_of_version(PyObject* dictionary) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return &reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
#pragma GCC diagnostic pop
}

// Changes with every write, and is never the same for two dictionaries. 0 if it does not: from 3.13
// an instance's attributes can be set without its dictionary.
inline uint64_t version_of(PyObject* dictionary) {
  const bool is_split = reinterpret_cast<PyDictObject*>(dictionary)->ma_values != nullptr;
  return PY_MINOR_VERSION >= 13 && is_split ? 0 : *address_of_version(dictionary);
}

// The memory that has the values of a dictionary without a version. Its first byte counts them.
inline std::span<const std::byte> split_values_of(PyObject* dictionary) {
  const auto* const first =
      reinterpret_cast<std::byte*>(reinterpret_cast<PyDictObject*>(dictionary)->ma_values);
  return {first, (1 + std::to_integer<size_t>(*first)) * sizeof(PyObject*)};
}

#else

inline std::span<const std::byte> split_values_of(PyObject*) { return {}; }
inline PyObject* function_of(PyFrameObject*) { return nullptr; }
inline PyObject** slots_of(PyFrameObject*) { return nullptr; }
inline bool trace_instructions(PyFrameObject*) { return true; }
inline void trace_lines(PyFrameObject*) {}
inline const uint64_t* address_of_version(PyObject*) { return nullptr; }
inline uint64_t version_of(PyObject*) { return 0; }

#endif

// Borrowed, or null if the object has died.
inline PyObject* referent_of(PyObject* reference) {
  PyObject* const object = reinterpret_cast<PyWeakReference*>(reference)->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

// A class attribute, borrowed, or null. Looking one up also gives the class a version.
inline PyObject* find_in_class(PyTypeObject* type, PyObject* name) {
  return _PyType_Lookup(type, name);
}

// Borrowed, or null.
inline PyObject* item_of(PyObject* dictionary, PyObject* key, Py_hash_t hash) {
  PyObject* const value = _PyDict_GetItem_KnownHash(dictionary, key, hash);
  if (value == nullptr) PyErr_Clear();
  return value;
}

// Where an instance that has a dictionary points to it.
inline PyObject** address_of_variables(PyObject* instance) {
  return _PyObject_GetDictPtr(instance);
}

// The object that a C structure holds at an offset.
inline PyObject* field_of(PyObject* object, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

}  // namespace tarry::python::cpython
