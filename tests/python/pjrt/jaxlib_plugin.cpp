// The library of the plugin that jaxlib_plugin.py is. It is loaded by a thread that has the GIL.
#include <Python.h>

extern "C" {

// Takes the place of Python's functions once the interpreter is ending.
void* do_nothing(void*) { return nullptr; }

void* GetPjrtApi() {
  PyObject* const module = PyImport_ImportModule("jaxlib_plugin");
  PyObject* const table = module != nullptr ? PyObject_CallMethod(module, "table", "") : nullptr;
  if (table == nullptr) PyErr_Print();
  return table != nullptr ? PyLong_AsVoidPtr(table) : nullptr;
}
}
