// Starting the engine, installing the device, and choosing the folder for compiled code.
#include <pybind11/stl.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "aten/install.h"
#include "python/bindings.h"
#include "python/plugin.h"

namespace tarry::python {

runtime::DiskCache& disk_cache() {
  static auto* const instance = new runtime::DiskCache;
  return *instance;
}

void bind_setup(py::module_& module) {
  py::class_<Plugin, std::unique_ptr<Plugin, py::nodelete>>(module, "Plugin")
      .def(py::init([](std::string path, std::string build) {
        return new Plugin(std::move(path), disk_cache(), std::move(build));
      }))
      .def(
          "configure",
          [](Plugin& p, pjrt::Client::Options options, std::string platform) {
            p.client.configure(std::move(options), std::move(platform));
          },
          py::arg("options"), py::arg("absent_platform") = "")
      .def_property_readonly("has_started", [](const Plugin& p) { return p.client.has_started(); })
      .def("devices", [](const Plugin& p) {
        const pjrt::Client::Devices& found = *without_gil([&] { return &p.client.devices(); });
        return py::make_tuple(found.handles.size(), found.kind);
      });

  module.def("start_engine", [](std::vector<std::string> libraries,
                                std::vector<std::string> packages, py::object load_compiler) {
    aten::start_engine(make_frontend({std::move(libraries), std::move(packages)}),
                       make_jit(std::move(load_compiler)), disk_cache());
    // Before it makes a stand-in, PyTorch would look for the device's Python module.
    torch::utils::set_requires_device_init(aten::kDeviceType, false);
  });
  module.def("install_device", [](Plugin* plugin, int device_count, bool asynchronous) {
    aten::install_device(plugin != nullptr ? &plugin->backend : nullptr, device_count,
                         asynchronous);
  });
  module.def("switch_to", [](Plugin& plugin) {
    without_gil([] { aten::tracer().finish_all_threads(trace::Cause::Settings); });
    aten::tracer().runner().set_device_backend(plugin.backend);
  });
  module.def("keep_one_device", [] { aten::tracer().keep_one_device(); });
  py::enum_<ir::Precision>(module, "Precision")
      .value("default", ir::Precision::Default)
      .value("high", ir::Precision::High)
      .value("highest", ir::Precision::Highest);
  module.def("set_precision", &set_precision);
  module.def("has_accelerator", [] { return aten::tracer().runner().has_accelerator(); });
  module.def("set_cache", [](const py::bytes& folder, std::string version, bool read_only) {
    disk_cache().configure({std::string(folder), std::move(version), read_only});
  });
}

}  // namespace tarry::python
