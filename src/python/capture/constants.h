// Values that never change, which guards hold and compare instead of following.
#pragma once

#include "python/bindings.h"

namespace tarry::python::capture {

// Whether no program could tell `value` from `constant`, other than with `is`. So NaN equals
// itself, and 1, 1.0 and True differ, as do the two zeros. It runs no Python.
bool is_same_constant(PyObject* value, PyObject* constant);

// Whether `constant` is a number other than a bool, or a tuple of such.
bool is_numeric(PyObject* constant);
// Whether `value` has the types and signs of the numeric `constant`, with zero as a sign.
bool has_same_signs(PyObject* value, PyObject* constant);

}  // namespace tarry::python::capture
