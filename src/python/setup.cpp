// Starting the engine, installing the device, and choosing the folder for compiled code.
#include <pybind11/stl.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "aten/install.h"
#include "pjrt/backend.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

runtime::DiskCache& disk() {
  static auto* const instance = new runtime::DiskCache;
  return *instance;
}

struct Plugin {
  pjrt::Client client;
  pjrt::Backend backend;

  Plugin(std::string path, const pjrt::Client::Options& options, const std::string& build)
      : client(std::move(path), options), backend(client, disk(), build) {}
};

}  // namespace

void bind_setup(py::module_& module) {
  // Tensors and programs outlive Python's objects.
  py::class_<Plugin, std::unique_ptr<Plugin, py::nodelete>>(module, "Plugin")
      .def(py::init<std::string, const pjrt::Client::Options&, const std::string&>())
      .def_property_readonly("platform", [](const Plugin& p) { return p.client.platform(); })
      .def_property_readonly("device_count",
                             [](const Plugin& p) { return p.client.device_count(); });

  module.def("start_engine",
             [](std::vector<std::string> library_folders, py::object load_compiler) {
               aten::start_engine(make_frontend(std::move(library_folders)),
                                  make_jit(std::move(load_compiler)), disk());
               // Before it makes a stand-in, PyTorch would look for the device's Python module.
               torch::utils::set_requires_device_init(aten::kDeviceType, false);
             });
  module.def("install_device", [](Plugin* plugin, int device_count, bool asynchronous) {
    aten::install_device(plugin != nullptr ? &plugin->backend : nullptr, device_count,
                         asynchronous);
  });
  module.def("set_cache", [](const py::bytes& folder, std::string version, bool read_only) {
    disk().configure({std::string(folder), std::move(version), read_only});
  });
}

}  // namespace tarry::python
