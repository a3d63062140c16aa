// Finds the lines of the user's program that an op came from, and raises and warns there.
#include <ATen/Parallel.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "python/interruptions.h"

namespace tarry::python {
namespace {

// All of its state belongs to the GIL.
class PythonFrontend final : public trace::Frontend {
 public:
  explicit PythonFrontend(std::vector<std::string> library_folders)
      : library_folders_(std::move(library_folders)) {}

  trace::Site current_site() override {
    trace::Site innermost = trace::kNoSite;
    walk([&](trace::Site site) {
      innermost = site;
      return false;
    });
    return innermost;
  }

  std::vector<trace::Site> current_stack() override {
    std::vector<trace::Site> stack;
    walk([&](trace::Site site) {
      stack.push_back(site);
      return true;
    });
    return stack;
  }

  trace::Place place(trace::Site site) override {
    const py::gil_scoped_acquire gil;
    return site == trace::kNoSite ? trace::Place() : places_[site];
  }

  trace::Site site_of(const trace::Place& place) override {
    const auto [entry, added] =
        sites_.try_emplace({place.function, place.file, place.line}, places_.size());
    if (added) places_.push_back(place);
    return entry->second;
  }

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
    }
  }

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

 private:
  // Bounds the code objects that are kept alive to be recognised.
  static constexpr size_t kMaxCodes = 8192;

  struct Code {
    py::object object;
    std::string function;
    std::string file;
    bool is_library;
    std::unordered_map<int, trace::Site> sites;  // by instruction
  };

  static std::string utf8(const py::object& text) {
    return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  }

  Code& code_of(PyFrameObject* frame) {
    auto object =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const auto known = codes_.find(object.ptr()); known != codes_.end()) return known->second;
    Code code{object, utf8(object.attr("co_name")), utf8(object.attr("co_filename"))};
    code.is_library = std::ranges::any_of(library_folders_,
                                          [&](const auto& f) { return code.file.starts_with(f); });
    if (codes_.size() >= kMaxCodes) std::exchange(codes_, {});
    return codes_.try_emplace(object.ptr(), std::move(code)).first->second;
  }

  // Visits the user's frames from the innermost, for as long as `visit` returns true.
  template <class Visit>
  void walk(const Visit& visit) {
    if (PyGILState_GetThisThreadState() == nullptr) return;
    const py::gil_scoped_acquire_simple gil;
    // Asking for a frame allocates, and the caller may hold the tracer's lock.
    const CollectorPause pause;
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (held) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      if (Code& code = code_of(frame); !code.is_library) {
        const auto [site, added] = code.sites.try_emplace(PyFrame_GetLasti(frame));
        if (added) site->second = site_of({code.function, code.file, PyFrame_GetLineNumber(frame)});
        if (!visit(site->second)) return;
      }
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
  }

  std::vector<std::string> library_folders_;
  std::unordered_map<PyObject*, Code> codes_;
  std::map<std::tuple<std::string, std::string, int>, trace::Site> sites_;
  std::vector<trace::Place> places_;
};

}  // namespace

trace::Frontend& make_frontend(std::vector<std::string> library_folders) {
  return *new PythonFrontend(std::move(library_folders));
}

}  // namespace tarry::python
