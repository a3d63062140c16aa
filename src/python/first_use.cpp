// Notices a program's first use of the name "xla", before the device is installed. Until then that
// name means PyTorch's built-in XLA device, which has no kernels of its own.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Generator.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/device/device.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

py::handle install_the_device;

// It counts no devices, because autograd would start a thread for each.
class BuiltInGuard final : public c10::impl::NoOpDeviceGuardImpl<c10::kXLA> {
 public:
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
};

c10::Device installed(std::optional<c10::Device> built_in) {
  const py::gil_scoped_acquire gil;
  install_the_device();
  return {aten::kDeviceType, built_in ? built_in->index() : c10::DeviceIndex{-1}};
}

at::Tensor empty(c10::SymIntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  return at::empty_symint(sizes, dtype, layout, installed(device), pinned, format);
}

at::Tensor empty_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<c10::Device> device, std::optional<bool> pinned) {
  return at::empty_strided_symint(sizes, strides, dtype, layout, installed(device), pinned);
}

bool names_the_device(const py::handle& values) {
  return std::any_of(values.begin(), values.end(), [](const py::handle& value) {
    return py::isinstance<py::str>(value) && utf8(value).starts_with("xla");
  });
}

// An object of this type must not be made for the built-in device, since it would stay so.
template <int Which>
void watch_constructor(PyTypeObject& type) {
  static const newfunc original = type.tp_new;
  type.tp_new = [](PyTypeObject* made, PyObject* args, PyObject* kwargs) -> PyObject* {
    try {
      if (names_the_device(args) ||
          (kwargs != nullptr && names_the_device(py::handle(kwargs).attr("values")())))
        install_the_device();
    } catch (py::error_already_set& error) {
      error.restore();
      return nullptr;
    }
    return original(made, args, kwargs);
  };
}

void call_at_first_use(py::object install) {
  install_the_device = install.release();
  c10::impl::registerDeviceGuard(c10::kXLA, new BuiltInGuard);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::XLA, __FILE__, __LINE__);
  library->impl("empty.memory_format", empty);
  library->impl("empty_strided", empty_strided);
  watch_constructor<0>(THPDeviceType);
  watch_constructor<1>(*reinterpret_cast<PyTypeObject*>(THPGeneratorClass));
}

}  // namespace

void bind_first_use(py::module_& module) { module.def("call_at_first_use", &call_at_first_use); }

}  // namespace tarry::python
