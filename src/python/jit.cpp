// Hands LLVM IR to the shim around llvmlite.
//
// llvmlite is Python, and Python runs a signal handler or a finalizer between any two of its lines.
// A handler's exception would be swallowed by one of llvmlite's many `__del__` methods, or leave
// its lock held, and a finalizer that read a tensor would need the compiler that it interrupted. So
// all of llvmlite runs on a thread of its own, where there are no handlers, with the collector off.
#include <pybind11/stl.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "ir/text.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

// The GIL is taken by hand: if Python ends this thread at exit, no destructor may release it.
std::exception_ptr run_with_gil_and_no_collector(const std::function<void()>& work) {
  std::exception_ptr error;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool was_collecting = PyGC_Disable() != 0;
  try {
    work();
  } catch (const py::error_already_set& raised) {
    error = raised.matches(PyExc_RuntimeError)
                ? std::make_exception_ptr(InternalError(raised.what()))
                : std::current_exception();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  if (was_collecting) PyGC_Enable();
  PyGILState_Release(state);
  return error;
}

class PythonJit final : public cpu::Jit {
 public:
  explicit PythonJit(py::object load_compiler) : load_compiler_(std::move(load_compiler)) {}

  cpu::Target target() override {
    if (!started_) with_compiler([] {});
    return target_;
  }

  std::string identity() override {
    target();
    return identity_;
  }

  std::string compile(const std::string& llvm_ir) override {
    std::string object;
    with_compiler([&] { object = compiler_.attr("compile")(llvm_ir).cast<std::string>(); });
    return object;
  }

  cpu::Module load(const std::vector<std::string>& objects,
                   const std::vector<std::string>& names) override {
    cpu::Module module;
    with_compiler([&] {
      py::list images;
      for (const std::string& object : objects) images.append(py::bytes(object));
      py::object library = compiler_.attr("load")(images, names);
      for (const std::string& name : names)
        module.functions.push_back(PyLong_AsVoidPtr(library[name.c_str()].ptr()));
      module.code = std::shared_ptr<PyObject>(library.release().ptr(), [this](PyObject* unused) {
        const std::scoped_lock lock(unused_mutex_);
        unused_libraries_.push_back(unused);
      });
    });
    return module;
  }

 private:
  // A thread for each call costs little beside LLVM, and leaves none for a forked child to miss.
  void with_compiler(const std::function<void()>& work) {
    const std::function<void()> task = [&] {
      if (!started_) start();
      unload_unused_libraries();
      work();
    };
    std::exception_ptr error;
    if (Py_IsInitialized() == 0) {
      // Python is shutting down, and lets no other thread run.
      error = run_with_gil_and_no_collector(task);
    } else {
      std::optional<py::gil_scoped_release> released;
      if (PyGILState_Check() != 0) released.emplace();
      const std::scoped_lock lock(compiler_mutex_);
      std::thread([&] { error = run_with_gil_and_no_collector(task); }).join();
    }
    if (error) std::rethrow_exception(error);
  }

  void start() {
    compiler_ = load_compiler_();
    identity_ = compiler_.attr("identity").cast<std::string>();
    target_ = compiler_.attr("target").cast<const cpu::NamedTarget&>().target();
    target_.has_sleef = compiler_.attr("has_sleef")(target_.vector_bytes).cast<bool>();
    started_ = true;
  }

  void unload_unused_libraries() {
    std::unique_lock lock(unused_mutex_);
    const std::vector<PyObject*> libraries = std::exchange(unused_libraries_, {});
    lock.unlock();
    for (PyObject* library : libraries) Py_DECREF(library);
  }

  std::mutex compiler_mutex_;
  py::object load_compiler_;
  py::object compiler_;
  std::atomic<bool> started_ = false;  // from then on, the next two never change
  std::string identity_;
  cpu::Target target_;

  // A kernel's last owner may be any thread, under any lock, so it only adds to this list.
  std::mutex unused_mutex_;
  std::vector<PyObject*> unused_libraries_;
};

}  // namespace

cpu::Jit& make_jit(py::object load_compiler) { return *new PythonJit(std::move(load_compiler)); }

void bind_targets(py::module_& module) {
  using cpu::NamedTarget;
  py::class_<NamedTarget>(module, "Target")
      .def_readonly("name", &NamedTarget::name)
      .def_readonly("features", &NamedTarget::features)
      .def_readonly("tuning", &NamedTarget::tuning)
      .def_property_readonly("triple", &NamedTarget::triple)
      .def_property_readonly("cpu", &NamedTarget::cpu)
      .def_property_readonly("runs_here", &NamedTarget::runs_here)
      .def_property_readonly("vector_bytes",
                             [](const NamedTarget& x) { return x.target().vector_bytes; });
  module.def("targets",
             [] { return std::vector(cpu::all_targets().begin(), cpu::all_targets().end()); });
  module.def("host_target", cpu::host_target);
}

}  // namespace tarry::python
