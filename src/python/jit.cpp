// Hands LLVM IR to the shim around llvmlite.
#include <pybind11/stl.h>

#include "ir/text.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

class PythonJit final : public cpu::Jit {
 public:
  explicit PythonJit(py::object load_compiler) : load_compiler_(std::move(load_compiler)) {}

  cpu::Target target() override {
    if (target_) return *target_;
    const py::gil_scoped_acquire gil;
    compiler_ = load_compiler_();
    identity_ = compiler_.attr("identity").cast<std::string>();
    return target_.emplace(compiler_.attr("vector_bytes").cast<int>(),
                           compiler_.attr("vector_registers").cast<int>(),
                           compiler_.attr("has_sleef").cast<bool>(),
                           compiler_.attr("multiplies_bfloat16").cast<bool>());
  }

  std::string identity() override {
    target();
    return identity_;
  }

  std::string compile(const std::string& llvm_ir) override {
    const py::gil_scoped_acquire gil;
    return call("compile", llvm_ir).cast<std::string>();
  }

  cpu::Module load(const std::vector<std::string>& objects,
                   const std::vector<std::string>& names) override {
    const py::gil_scoped_acquire gil;
    py::list images;
    for (const std::string& object : objects) images.append(py::bytes(object));
    py::object library = call("load", images, names);
    cpu::Module module;
    for (const std::string& name : names)
      module.functions.push_back(PyLong_AsVoidPtr(library[name.c_str()].ptr()));
    module.code = std::shared_ptr<void>(library.release().ptr(), [](void* object) {
      const py::gil_scoped_acquire gil;
      Py_DECREF(static_cast<PyObject*>(object));
    });
    return module;
  }

 private:
  template <class... Arguments>
  py::object call(const char* method, const Arguments&... arguments) {
    try {
      return compiler_.attr(method)(arguments...);
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_RuntimeError)) throw InternalError(error.what());
      throw;
    }
  }

  std::string identity_;
  py::object load_compiler_;
  py::object compiler_;
  std::optional<cpu::Target> target_;
};

}  // namespace

cpu::Jit& make_jit(py::object load_compiler) { return *new PythonJit(std::move(load_compiler)); }

}  // namespace tarry::python
