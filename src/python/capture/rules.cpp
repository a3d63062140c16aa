#include "python/capture/rules.h"

#include <pybind11/stl.h>

namespace tarry::python::capture {

Rules::Rules()
    : bytecode(py::module_::import("tarry._capture.bytecode")),
      functions(py::module_::import("tarry._capture.functions")),
      objects(py::module_::import("tarry._capture.objects")) {}

Kind Rules::kind_of(PyTypeObject* type) {
  if (const auto known = kinds_.find(type); known != kinds_.end()) return known->second;
  held_.push_back(py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(type)));
  return kinds_[type] = objects.attr("kind_of")(held_.back()).cast<Kind>();
}

bool Rules::is_constant(PyObject* value) {
  if (PyTuple_CheckExact(value) || PyFrozenSet_CheckExact(value)) {
    if (constants_.contains(value)) return true;
    // Tuples can nest without bound.
    if (Py_EnterRecursiveCall("") != 0) {
      PyErr_Clear();
      return false;
    }
    const py::handle items(value);
    const bool are_all =
        std::all_of(items.begin(), items.end(), [&](py::handle x) { return is_constant(x.ptr()); });
    Py_LeaveRecursiveCall();
    constexpr size_t kFew = 16;
    const auto is_tuple = [](py::handle x) { return PyTuple_Check(x.ptr()); };
    if (are_all && (py::len(items) > kFew || std::any_of(items.begin(), items.end(), is_tuple))) {
      constants_.insert(value);
      held_.push_back(py::reinterpret_borrow<py::object>(value));
    }
    return are_all;
  }
  if (PySlice_Check(value)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value);
    return is_constant(slice->start) && is_constant(slice->stop) && is_constant(slice->step);
  }
  if (PyType_Check(value))
    return PyType_HasFeature(reinterpret_cast<PyTypeObject*>(value), Py_TPFLAGS_IMMUTABLETYPE) != 0;
  if (PyCFunction_Check(value)) {
    PyObject* const receiver = receiver_of(value);
    return receiver == nullptr || is_constant(receiver);
  }
  return kind_of(Py_TYPE(value)) == Kind::Constant;
}

const Rule& Rules::rule_of(PyObject* callable, const void* identity) {
  if (const auto known = rules_.find(identity); known != rules_.end()) return known->second;
  if (callable == identity || is_constant(callable))
    held_.push_back(py::reinterpret_borrow<py::object>(callable));
  return rules_[identity] = functions.attr("rule_of")(py::handle(callable)).cast<Rule>();
}

std::shared_ptr<const Code> Rules::code_of(PyObject* code) {
  if (const auto known = codes_.find(code); known != codes_.end()) return known->second;
  held_.push_back(py::reinterpret_borrow<py::object>(code));
  return codes_[code] = bytecode.attr("code_of")(held_.back()).cast<std::shared_ptr<Code>>();
}

std::string Rules::name_of(PyObject* callable) const {
  return objects.attr("name_of")(py::handle(callable)).cast<std::string>();
}

// A plain function has its module there, and one of pybind11's has a record of its overloads.
PyObject* receiver_of(PyObject* function) {
  PyObject* const self = reinterpret_cast<PyCFunctionObject*>(function)->m_self;
  if (self == nullptr || PyModule_Check(self) || PyCapsule_CheckExact(self)) return nullptr;
  return std::string_view(Py_TYPE(self)->tp_name).find("pybind11_detail") == std::string_view::npos
             ? self
             : nullptr;
}

void bind_rules(py::module_& module) {
  py::enum_<Kind>(module, "Kind")
      .value("constant", Kind::Constant)
      .value("visible", Kind::Visible)
      .value("singleton", Kind::Singleton)
      .value("opaque", Kind::Opaque)
      .value("forbidden", Kind::Forbidden);
  py::enum_<Action>(module, "Action")
      .value("compute", Action::Compute)
      .value("refuse", Action::Refuse)
      .value("load_attribute", Action::LoadAttribute)
      .value("store_attribute", Action::StoreAttribute)
      .value("delete_attribute", Action::DeleteAttribute)
      .value("load_item", Action::LoadItem)
      .value("store_item", Action::StoreItem)
      .value("load_global", Action::LoadGlobal)
      .value("store_global", Action::StoreGlobal)
      .value("load_cell", Action::LoadCell)
      .value("store_cell", Action::StoreCell)
      .value("load_super_attribute", Action::LoadSuperAttribute)
      .value("import_module", Action::Import)
      .value("iterate", Action::Iterate)
      .value("call", Action::Call)
      .value("call_with_names", Action::CallWithNames)
      .value("call_unpacked", Action::CallUnpacked)
      .value("call_getter", Action::CallGetter)
      .value("call_setter", Action::CallSetter)
      .value("call_field_getter", Action::CallFieldGetter)
      .value("call_field_setter", Action::CallFieldSetter)
      .value("construct", Action::Construct)
      .value("get_type", Action::GetType)
      .value("get_variables", Action::GetVariables)
      .value("reduce", Action::Reduce)
      .value("format", Action::Format)
      .value("view", Action::View)
      .value("query", Action::Query)
      .value("see_offsets", Action::SeeOffsets)
      .value("add_python_to_backward", Action::AddPythonToBackward)
      .value("run_backward", Action::RunBackward);
  py::enum_<Tracing>(module, "Tracing")
      .value("whole", Tracing::Whole)
      .value("callees_only", Tracing::CalleesOnly)
      .value("none", Tracing::None)
      .value("generator_state", Tracing::GeneratorState)
      .value("optimizer_step", Tracing::OptimizerStep);
  py::class_<Rule>(module, "Rule").def(py::init<Action, std::string>());
  py::class_<Code, std::shared_ptr<Code>>(module, "Code")
      .def(py::init<Tracing>())
      .def("add", [](Code& code, size_t offset, const Rule& rule, int top, int operands,
                     int argument, py::object name, int next, int target) {
        code.instructions.resize(std::max(code.instructions.size(), offset / 2 + 1));
        code.instructions[offset / 2] = {rule, top,   operands, argument, std::move(name),
                                         next, target};
      });
}

}  // namespace tarry::python::capture
