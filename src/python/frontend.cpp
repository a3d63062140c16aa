// Python as the core sees it.
#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "python/bindings.h"
#include "python/interruptions.h"
#include "python/source_lines.h"
#include "runtime/out_of_memory.h"

namespace tarry::python {
namespace {

std::atomic<std::optional<ir::Precision>> chosen_precision;

class PythonFrontend final : public trace::Frontend {
 public:
  explicit PythonFrontend(Folders folders) : lines_(std::move(folders)) {}

  trace::Site current_site() override { return lines_.innermost(); }
  std::vector<trace::Site> current_stack() override { return lines_.stack(); }
  trace::Place place(trace::Site site) override { return lines_.place(site); }
  trace::Site site_of(const trace::Place& place) override { return lines_.site_of(place); }
  void name_callers(bool wanted) override { lines_.names_callers = wanted; }

  [[noreturn]] void raise(trace::Refusal refusal, const std::string& message) override {
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    const char* type =
        refusal == trace::Refusal::GraphBreak ? "GraphBreakError" : "GraphLimitError";
    py::set_error(py::module_::import("tarry._errors").attr(type), message.c_str());
    throw py::error_already_set();
  }

  // One `error_already_set` can be handed back to Python only once.
  [[noreturn]] void rethrow(const std::exception_ptr& error) override {
    try {
      std::rethrow_exception(error);
    } catch (const py::error_already_set& raised) {
      const py::gil_scoped_acquire gil;
      PyErr_Restore(raised.type().inc_ref().ptr(), raised.value().inc_ref().ptr(),
                    raised.trace().inc_ref().ptr());
      throw py::error_already_set();
    } catch (const std::bad_alloc&) {
      runtime::throw_out_of_memory("An allocation failed.");
    }
  }

  void note_failure() override { take_back_skipped_updates(); }

  void warn(trace::Site site, const std::string& message) override {
    const trace::Place where = place(site);
    const py::gil_scoped_acquire gil;
    if (PyErr_WarnExplicit(PyExc_UserWarning, message.c_str(), where.file.c_str(), where.line,
                           "tarry", nullptr) < 0) {
      throw py::error_already_set();
    }
  }

  void while_others_run(const std::function<void()>& wait) override {
    if (PyGILState_Check() == 0) return wait();
    const py::gil_scoped_release released;
    wait();
  }

  void raise_if_interrupted() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() < 0) throw py::error_already_set();
  }

  void without_interruptions(const std::function<void()>& work) override {
    const bool had_gil = PyGILState_Check() != 0;
    const py::gil_scoped_acquire gil;
    Deferral deferral;
    deferral.begin();
    try {
      had_gil ? work() : while_others_run(work);
    } catch (...) {
      deferral.end();
      throw;
    }
    deferral.end();
  }

  std::function<void()> thread_settings() override {
    return [threads = at::get_num_threads()] {
      if (at::get_num_threads() != threads) at::set_num_threads(threads);
    };
  }

  ir::Numerics numerics() override {
    using enum ir::Precision;
    const bool is_deterministic = at::globalContext().deterministicAlgorithms();
    if (const std::optional<ir::Precision> chosen = chosen_precision)
      return {*chosen, *chosen, is_deterministic};
    // The older getters throw once a program has used the newer setters.
    const auto allows_tf32 = [](at::Float32Op op) {
      return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
             at::Float32Precision::TF32;
    };
    const bool is_medium =
        at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
        at::Float32Precision::BF16;
    const ir::Precision reduced = is_medium ? Default : High;
    return {allows_tf32(at::Float32Op::MATMUL) ? reduced : Highest,
            allows_tf32(at::Float32Op::CONV) ? High : Highest, is_deterministic};
  }

 private:
  SourceLines lines_;
};

}  // namespace

trace::Frontend& make_frontend(Folders folders) { return *new PythonFrontend(std::move(folders)); }

void set_precision(ir::Precision precision) { chosen_precision = precision; }

}  // namespace tarry::python
