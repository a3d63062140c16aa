#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>

#include "cpu/support/host.h"
#include "runtime/disk_cache.h"
#include "trace/tape/dry_run.h"
#include "trace/tracer.h"

namespace tarry::python {

namespace py = pybind11;

struct Folders {
  std::vector<std::string> libraries;  // ours and PyTorch's, whose lines are never named
  std::vector<std::string> packages;   // what else is installed
};

trace::Frontend& make_frontend(Folders folders);
// Takes the place of PyTorch's own setting.
void set_precision(ir::Precision precision);
runtime::DiskCache& disk_cache();
// `load_compiler()` gives a `_tarry.jit.Compiler`, and is called when the first kernel needs one.
cpu::Jit& make_jit(py::object load_compiler);

// Has each optimizer undo on the host those of its steps that a failure skipped.
void take_back_skipped_updates();

void bind_setup(py::module_& module);
void bind_first_use(py::module_& module);
void bind_targets(py::module_& module);
void bind_compiling(py::module_& module);
void bind_fused(py::module_& module);
void bind_host_functions(py::module_& module);
void bind_process_group(py::module_& module);
void bind_replayer(py::module_& module);
void bind_recordings(py::module_& module);
void bind_call_tracer(py::module_& module);
void bind_autograd(py::module_& module);
void bind_histories(py::module_& module);
void bind_optimizer_steps(py::module_& module);
void bind_regions(py::module_& module);
void bind_recovery(py::module_& module);
void bind_debugging(py::module_& module);
void bind_sharding(py::module_& module);

inline std::string utf8(const py::handle& text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

// Raises `Refused`, which is Python's form of a trace::CaptureRefused.
[[noreturn]] inline void raise_refused(const std::string& why) {
  py::set_error(py::module_::import("_tarry.refusal").attr("Refused"), why.c_str());
  throw py::error_already_set();
}

template <class Work>
auto or_refused(const Work& work) {
  try {
    return work();
  } catch (const trace::CaptureRefused& refused) {
    raise_refused(refused.why());
  }
}

// Runs `work` without the GIL, and raises what it throws as PyTorch would.
template <class Work>
auto without_gil(const Work& work) {
  try {
    const py::gil_scoped_release released;
    return work();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
}

}  // namespace tarry::python
