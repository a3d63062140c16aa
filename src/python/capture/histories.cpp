// Finds what a captured function remembers of the calls that are like this one.
#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/replay/call_key.h"
#include "python/capture/locations.h"
#include "python/interruptions.h"
#include "python/objects.h"

namespace tarry::python {
namespace {

// Builds the key of a call. Guards decide whether a call is replayed, and its key only narrows down
// which guards to try. So the key may leave things out: it has what usually tells calls apart.
class KeyBuilder {
 public:
  KeyBuilder(aten::CallKey& key, PyTypeObject* module_type)
      : key_(key), module_type_(module_type) {}

  // Within an object only tensors count, since the function may never read its other attributes.
  void add(PyObject* value, int depth, bool is_in_object) {
    if (budget_ == 0) return;
    --budget_;
    if (THPVariable_Check(value)) {
      if (aten::is_plain(THPVariable_Unpack(value))) key_.add_tensor(THPVariable_Unpack(value));
    } else if (PyDict_Check(value) ||
               (!is_in_object && (PyTuple_Check(value) || PyList_Check(value)))) {
      add_elements(value, depth, is_in_object);
    } else if (is_in_object) {
      return;
    } else if (PyFloat_CheckExact(value)) {
      key_.add_float(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyBool_Check(value)) {
      key_.add_integer(PyObject_Hash(value));
    } else if (PyObject_TypeCheck(value, module_type_) != 0) {
      key_.add_integer(reinterpret_cast<intptr_t>(value));
    } else if (PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_MANAGED_DICT) != 0) {
      const py::object variables = capture::load(value, {capture::Place::Variables});
      add_elements(variables.ptr(), std::min(depth, 2), true);
    }
  }

 private:
  void add_elements(PyObject* container, int depth, bool is_in_object) {
    if (depth == 0) return;
    std::vector<PyObject*> elements;
    if (capture::measure(container, capture::Place::Length) <= budget_)
      capture::list_elements(container, elements);
    if (!is_in_object) key_.add_integer(std::ssize(elements));
    for (PyObject* const each : elements) add(each, depth - 1, is_in_object);
  }

  aten::CallKey& key_;
  PyTypeObject* module_type_;
  int budget_ = 512;
};

// Whether something must see each op or each line, which a replay would hide from it.
const char* observer_of_this_thread() {
  const PyThreadState& thread = *PyThreadState_Get();
  if (thread.c_tracefunc != nullptr || thread.tracing != 0)
    return "a debugger or a coverage tool has set a trace function (`sys.settrace`)";
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0)
    return "it is called under a `TorchDispatchMode`";
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode))
    return "it is called under a transform of `torch.func`";
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer))
    return "it is called under `torch.jit.trace`";
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty())
    return "it is called under `saved_tensors_hooks`, as in a checkpoint";
  if (torch::autograd::AnomalyMode::is_enabled()) return "it is called under `detect_anomaly`";
  return nullptr;
}

class Histories {
 public:
  static constexpr int kMaxDepth = 5;

  Histories(py::object make_history, py::type module_type)
      : make_history_(std::move(make_history)), module_type_(std::move(module_type)) {}

  py::object of(const py::tuple& args, const py::dict& kwargs) {
    if (const char* const why = observer_of_this_thread()) raise_refused(why);
    aten::CallKey key(args.size() + kwargs.size());
    key.add_modes();
    {
      // A finalizer could free what the builder has listed.
      const CollectorPause pause;
      KeyBuilder builder(key, reinterpret_cast<PyTypeObject*>(module_type_.ptr()));
      builder.add(args.ptr(), kMaxDepth, false);
      builder.add(kwargs.ptr(), kMaxDepth, false);
    }
    aten::CallKey::Words words = key.finish({key.tensors, false});
    std::shared_ptr<PyObject> history = cache_.find(words);
    if (!history) history = cache_.insert(std::move(words), hold(make_history_()));
    return py::reinterpret_borrow<py::object>(history.get());
  }

 private:
  const py::object make_history_;
  const py::type module_type_;
  aten::CallCache<PyObject> cache_;
};

}  // namespace

void bind_histories(py::module_& module) {
  py::class_<Histories>(module, "Histories")
      .def(py::init<py::object, py::type>())
      .def("of", torch::wrap_pybind_function(
                     [](Histories& self, const py::tuple& args, const py::dict& kwargs) {
                       return self.of(args, kwargs);
                     }));
}

}  // namespace tarry::python
