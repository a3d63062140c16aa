// Finds the line of the user's program that an op came from.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/text.h"
#include "python/bindings.h"

namespace tarry::python {
namespace {

// All of its state belongs to the GIL.
class PythonFrontend final : public trace::Frontend {
 public:
  explicit PythonFrontend(std::vector<std::string> library_folders)
      : library_folders_(std::move(library_folders)) {}

  trace::Site current_site() override {
    if (PyGILState_GetThisThreadState() == nullptr) return trace::kNoSite;
    const PyGILState_STATE gil = PyGILState_Ensure();
    const trace::Site site = find_site();
    PyGILState_Release(gil);
    return site;
  }

  std::string describe(trace::Site site) override {
    const py::gil_scoped_acquire gil;
    return site == trace::kNoSite ? "an unknown line" : lines_[site];
  }

  void while_others_run(const std::function<void()>& wait) override {
    if (PyGILState_Check() == 0) return wait();
    const py::gil_scoped_release released;
    wait();
  }

 private:
  // Bounds the code objects that are kept alive to be recognised.
  static constexpr size_t kMostCodes = 8192;

  struct Code {
    py::object object;
    std::string file;
    bool is_library;
    std::unordered_map<int, trace::Site> sites;  // by instruction
  };

  Code& code_of(PyFrameObject* frame) {
    auto object =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const auto known = codes_.find(object.ptr()); known != codes_.end()) return known->second;
    const auto file =
        object.attr("co_filename").attr("encode")("utf-8", "backslashreplace").cast<std::string>();
    const bool is_library =
        std::ranges::any_of(library_folders_, [&](const auto& f) { return file.starts_with(f); });
    if (codes_.size() >= kMostCodes) std::exchange(codes_, {});
    return codes_.try_emplace(object.ptr(), Code{object, file, is_library}).first->second;
  }

  trace::Site find_site() {
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (held) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      if (Code& code = code_of(frame); !code.is_library) {
        const auto [site, added] = code.sites.try_emplace(PyFrame_GetLasti(frame));
        if (added) site->second = intern(concat(code.file, ':', PyFrame_GetLineNumber(frame)));
        return site->second;
      }
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    return trace::kNoSite;
  }

  trace::Site intern(const std::string& line) {
    const auto [entry, added] = sites_.try_emplace(line, lines_.size());
    if (added) lines_.push_back(line);
    return entry->second;
  }

  std::vector<std::string> library_folders_;
  std::unordered_map<PyObject*, Code> codes_;
  std::map<std::string, trace::Site> sites_;
  std::vector<std::string> lines_;
};

}  // namespace

trace::Frontend& make_frontend(std::vector<std::string> library_folders) {
  return *new PythonFrontend(std::move(library_folders));
}

}  // namespace tarry::python
