// Calls. A Python function is traced as it runs, and a C function needs a rule.
#include <torch/csrc/Dtype.h>

#include "aten/device/device.h"
#include "ir/text.h"
#include "python/capture/operations.h"
#include "python/cpython.h"

namespace tarry::python::capture {
namespace {

// A slot's wrapper that is bound to an object, such as `super().__setattr__`.
struct BoundSlot {
  PyObject base;
  PyObject* wrapper;
  PyObject* self;
};

bool is_bound_slot(PyObject* callable) {
  static PyTypeObject* const type = standard_type("types", "MethodWrapperType");
  return Py_IS_TYPE(callable, type);
}

bool is_partial(PyObject* callable) {
  static PyTypeObject* const type = standard_type("functools", "partial");
  return Py_TYPE(callable)->tp_call == type->tp_call;
}

bool is_cached(PyObject* callable) {
  static PyTypeObject* const type = standard_type("_functools", "_lru_cache_wrapper");
  return Py_IS_TYPE(callable, type);
}

PyObject* python_call_of(PyObject* callable) {
  static PyObject* const name = interned("__call__");
  PyObject* const method = cpython::find_in_class(Py_TYPE(callable), name);
  return method != nullptr && PyFunction_Check(method) ? method : nullptr;
}

const void* identity_of(PyObject* callable) {
  if (!PyCFunction_Check(callable)) return callable;
  return reinterpret_cast<PyCFunctionObject*>(callable)->m_ml;
}

}  // namespace

Outcome Operations::call(PyObject* callable, Operands operands, int depth) {
  if (PyFunction_Check(callable)) return {};
  if (depth > kMaxDepth) refuse_here("it calls wrappers that are nested too deeply");
  touch(callable);
  if (PyMethod_Check(callable))
    return call_with(PyMethod_GET_FUNCTION(callable), PyMethod_GET_SELF(callable), operands, depth);
  if (is_bound_slot(callable)) {
    const py::object wrapper =
        log_.read(callable, field_at(offsetof(BoundSlot, wrapper), "__func__"));
    const py::object self = log_.read(callable, field_at(offsetof(BoundSlot, self), "__self__"));
    return call_with(wrapper.ptr(), self.ptr(), operands, depth);
  }
  if (PyCFunction_Check(callable) && receiver_of(callable) != nullptr) {
    const py::object self = read_receiver(callable);
    c10::SmallVector<PyObject*, 8> all{self.ptr()};
    all.append(operands.begin(), operands.end());
    return apply(rules_.rule_of(callable, identity_of(callable)), callable, all);
  }
  if (!rules_.is_constant(callable)) {
    if (python_call_of(callable) != nullptr || PyCallable_Check(callable) == 0) return {};
    if (is_partial(callable)) return call_partial(callable, operands, depth);
    if (is_cached(callable)) return call_cached(callable, operands);
    if (PyWeakref_CheckRef(callable)) {
      log_.read(callable, {Place::Referent});
      return {};
    }
    if (!PyType_Check(callable))
      refuse_here(concat("it calls a ", Py_TYPE(callable)->tp_name, ", which is C code,"));
  }
  return apply(rules_.rule_of(callable, identity_of(callable)), callable, operands);
}

py::object Operations::read_receiver(PyObject* method) {
  if (log_.is_old(method)) log_.read_measure(log_.node_of(method), Place::Definition);
  return log_.read(method, field_at(offsetof(PyCFunctionObject, m_self), "__self__"));
}

Outcome Operations::call_with(PyObject* callable, PyObject* first, Operands rest, int depth) {
  if (PyFunction_Check(callable)) return {};
  c10::SmallVector<PyObject*, 8> all{first};
  all.append(rest.begin(), rest.end());
  return call(callable, all, depth + 1);
}

Outcome Operations::call_partial(PyObject* partial, Operands operands, int depth) {
  const auto part = [&](const char* name) {
    const py::str attribute(name);
    load_attribute(partial, attribute.ptr());
    return py::getattr(partial, attribute);
  };
  const py::object function = part("func");
  const py::tuple first = part("args");
  const py::dict keywords = part("keywords");
  use(first.ptr(), Use::Contents);
  use(keywords.ptr(), Use::Contents);
  c10::SmallVector<PyObject*, 8> all;
  for (const py::handle each : first) all.push_back(each.ptr());
  all.append(operands.begin(), operands.end());
  for (const auto& [name, value] : keywords) all.push_back(value.ptr());
  return call(function.ptr(), all, depth + 1);
}

// A hit gives the same object for as long as the cache is unchanged. A miss changes it.
Outcome Operations::call_cached(PyObject* wrapper, Operands operands) {
  const std::string name = rules_.name_of(wrapper);
  const py::dict cache = rules_.objects.attr("cache_of")(py::handle(wrapper));
  if (cache.empty()) refuse_here(concat("it fills the cache of `", name, '`'));
  // A wrapper has one cache for life, so the guard needs this very wrapper.
  log_.pin(wrapper);
  log_.add_kept(cache.ptr(), name + ".cache");
  log_.read_measure(log_.node_of(cache.ptr()), Place::DictionaryVersion);
  for (PyObject* const each : operands) use(each, Use::Hashed);
  return {.is_cached = true};
}

Outcome Operations::apply(const Rule& rule, PyObject* callable, Operands operands) {
  const auto needs = [&](size_t count) {
    if (operands.size() < count)
      refuse_here(concat("it calls `", rules_.name_of(callable), "` in an unusual way"));
  };
  switch (rule.action) {
    case Action::LoadAttribute:
      needs(2);
      load_attribute(operands[0], operands[1]);
      return {};
    case Action::StoreAttribute:
      needs(2);
      store_attribute(operands[0], operands[1], operands.size() > 2 ? operands[2] : nullptr);
      return {};
    case Action::CallGetter:
      needs(2);
      if (!PyUnicode_CheckExact(operands[1])) break;
      if (rules_.is_constant(operands[0])) {
        load_from_constant(operands[0], operands[1]);
      } else {
        touch(operands[0]);
        get_with(callable, operands[0], operands[1]);
      }
      return {};
    case Action::CallSetter:
      needs(2);
      set_with(callable, operands[0], operands[1], operands.size() > 2 ? operands[2] : nullptr);
      return {};
    case Action::CallFieldGetter:
      needs(2);
      touch(operands[1]);
      if (PyObject_TypeCheck(operands[1], PyDescr_TYPE(operands[0])) != 0)
        get_field(operands[0], operands[1], PyDescr_NAME(operands[0]));
      return {};
    case Action::CallFieldSetter:
      needs(3);
      set_field(operands[0], operands[1], operands[2]);
      return {};
    case Action::GetVariables:
      needs(1);
      load_attribute(operands[0], py::str("__dict__").ptr());
      return {};
    case Action::Reduce:
      needs(1);
      reduce(operands[0]);
      return {Use::Contents};
    case Action::LoadItem: needs(2); return load_item(operands[0], operands[1]);
    case Action::StoreItem: needs(3); return store_item(operands[0], operands[1], operands[2]);
    case Action::Construct:
      needs(1);
      return apply(rules_.rule_of(operands[0], operands[0]), operands[0], operands.subspan(1));
    case Action::GetType:
      if (operands.size() != 1) refuse_here("it makes a class");
      break;
    case Action::Format:
      needs(1);
      if (rules_.functions.attr("reads_attributes")(py::handle(operands[0])).cast<bool>())
        refuse_here("it reads attributes through a format string");
      break;
    case Action::Iterate:
      // With a sentinel, `iter` calls its first operand.
      if (operands.size() > 1) use(operands[0], Use::Called);
      break;
    case Action::Query: log_.query(callable); break;
    case Action::SeeOffsets: log_.sees_offsets = true; break;
    case Action::View:
      log_.sees_offsets |=
          std::ranges::any_of(operands, [](PyObject* x) { return THPDtype_Check(x); });
      break;
    case Action::AddPythonToBackward:
      if (!python_in_backward) python_in_backward = aten::tracer().frontend().current_site();
      break;
    case Action::RunBackward: {
      // The engine, the roots, their gradients, and whether to keep the graph.
      needs(4);
      const Outcome outcome = use_all(rule, operands);
      log_.write_gradients();
      on_backward(operands[1], operands[3] != Py_False);
      return outcome;
    }
    case Action::Compute: break;
    default:
      refuse_here(
          concat("it calls `", rules_.name_of(callable), "`, which is not known to be pure,"));
  }
  return use_all(rule, operands);
}

// C code is given `callable`, and may call it with operands that the tracer does not see. Those
// come from its other operands, which it uses deeply.
void Operations::require_pure(PyObject* callable) {
  if (PyCallable_Check(callable) == 0 || PyFunction_Check(callable)) return;
  if (PyMethod_Check(callable) && PyFunction_Check(PyMethod_GET_FUNCTION(callable))) return;
  if (!rules_.is_constant(callable) && python_call_of(callable) != nullptr) return;
  if (is_partial(callable)) return require_pure(py::getattr(callable, "func").ptr());
  const bool has_rule =
      PyType_Check(callable) || PyCFunction_Check(callable) || rules_.is_constant(callable);
  const Action action =
      has_rule ? rules_.rule_of(callable, identity_of(callable)).action : Action::Refuse;
  const bool is_higher_order =
      has_rule && rules_.rule_of(callable, identity_of(callable)).uses.find_first_of("fak") !=
                      std::string::npos;
  if ((action != Action::Compute && action != Action::LoadItem && action != Action::GetType) ||
      is_higher_order)
    refuse_here(concat("it has C code call `", rules_.name_of(callable), '`'));
}

}  // namespace tarry::python::capture
