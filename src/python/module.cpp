#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/storage.h"
#include "cpu/schedule.h"
#include "cpu/support/parallel.h"
#include "python/bindings.h"
#include "runtime/metrics.h"
#include "runtime/pool.h"

namespace tarry::python {

namespace {

void bind_metrics(py::module_& module) {
  module.def("counters", &runtime::counter_values);
  module.def("metrics", [] {
    py::dict all;
    for (const auto& [name, data] : runtime::metric_values()) {
      all[name.c_str()] = py::make_tuple(data.count, data.total, py::tuple(py::cast(data.samples)));
    }
    return all;
  });
  // Calls `body` with this thread's parallel loops profiled, and gives their counters.
  module.def("profile_teams", [](const py::function& body) {
    cpu::TeamProfile profile;
    const auto stop = c10::make_scope_exit([] { cpu::TeamProfile::active = nullptr; });
    cpu::TeamProfile::active = &profile;
    body();
    using py::literals::operator""_a;
    return py::dict("loops"_a = profile.loops, "tasks"_a = profile.tasks,
                    "wake_ups"_a = profile.wake_ups, "total_time"_a = profile.total_time,
                    "critical_time"_a = profile.critical_time, "mean_time"_a = profile.mean_time,
                    "scratch_bytes"_a = profile.scratch_bytes);
  });
  module.def("clear_counters", &runtime::clear_counters);
  module.def("clear_metrics", &runtime::clear_metrics);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using aten::tracer;
  py::enum_<trace::JitMode>(module, "JitMode")
      .value("auto", trace::JitMode::Auto)
      .value("always", trace::JitMode::Always)
      .value("never", trace::JitMode::Never);

  bind_setup(module);
  bind_first_use(module);
  bind_fused(module);
  module.def("sync", [] { without_gil([] { tracer().flush(); }); });
  module.def("wait", [] { without_gil([] { tracer().wait(); }); });
  module.def("finish_all_threads",
             [] { without_gil([] { tracer().finish_all_threads(trace::Cause::Settings); }); });
  module.def("shut_down", [] { without_gil([] { tracer().shut_down(); }); });
  module.def("device_count", [] { return tracer().device_count(); });
  module.def("end_optimizer_step",
             [] { without_gil([] { tracer().flush(trace::Cause::OptimizerStep); }); });
  module.def(
      "count", [](const std::string& name, int64_t by) { runtime::counter(name) += by; },
      py::arg("name"), py::arg("by") = 1);
  module.def("is_eager", [] { return tracer().eager.load(); });
  module.def("is_pending",
             [](const at::Tensor& x) { return tracer().is_pending(aten::lazy_storage(x)); });
  module.def("set_eager", [](bool eager) { tracer().eager = eager; });
  module.def("set_jit_mode", [](trace::JitMode mode) { tracer().runner().jit_mode = mode; });
  module.def("set_verifying", [](bool verifies) { cpu::verifies_passes = verifies; });
  module.def("cached_graphs", [] { return tracer().runner().cached_graphs(); });
  module.def("clear_caches", [] { tracer().runner().clear_caches(); });
  module.def("trim_memory", &runtime::pool::trim);
  module.def("reserved_bytes", &runtime::pool::reserved_bytes);
  module.def("default_generator", [](int device) {
    const int index = aten::index_of(aten::device_at(device));
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator(index)));
  });
  bind_metrics(module);
  bind_host_functions(module);
  bind_process_group(module);
  bind_replayer(module);
  bind_targets(module);
  bind_compiling(module);
  bind_recordings(module);
  bind_call_tracer(module);
  bind_autograd(module);
  bind_histories(module);
  bind_optimizer_steps(module);
  bind_regions(module);
  bind_recovery(module);
  bind_debugging(module);
  bind_sharding(module);
}

}  // namespace tarry::python
