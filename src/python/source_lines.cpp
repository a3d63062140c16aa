#include "python/source_lines.h"

#include <algorithm>

#include "python/interruptions.h"

// Later releases lay their frames out otherwise, and always take the way through the public API.
#define TARRY_READS_FRAMES (PY_MINOR_VERSION == 11)
#if TARRY_READS_FRAMES
#include <internal/pycore_frame.h>
#endif

namespace tarry::python {
namespace {

// Bounds the code objects that are kept alive to be recognised.
constexpr size_t kMaxCodes = 8192;

std::string utf8(const py::object& text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

}  // namespace

trace::Site SourceLines::innermost() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return trace::kNoSite;
  if (const std::optional<trace::Site> known = innermost_if_known(*thread)) return *known;
  const std::vector<trace::Site> sites = walk(1);
  return sites.empty() ? trace::kNoSite : sites[0];
}

std::vector<trace::Site> SourceLines::stack() {
  return PyGILState_GetThisThreadState() == nullptr ? std::vector<trace::Site>() : walk(SIZE_MAX);
}

// PyTorch lets go of the GIL for each op, and taking it back here would make threads queue for it
// twice an op. A thread's own frames cannot change while it is in C++, so they are read without.
std::optional<trace::Site> SourceLines::innermost_if_known(
    [[maybe_unused]] const PyThreadState& thread) {
#if TARRY_READS_FRAMES
  const std::scoped_lock lock(mutex_);
  for (auto* frame = thread.cframe->current_frame; frame != nullptr; frame = frame->previous) {
    const auto code = codes_.find(frame->f_code);
    if (code == codes_.end()) break;
    if (code->second.is_library) continue;
    const auto offset = static_cast<int>(_PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT));
    const auto site = code->second.sites.find(offset);
    if (site == code->second.sites.end()) break;
    return site->second;
  }
#endif
  return std::nullopt;
}

std::vector<trace::Site> SourceLines::walk(size_t limit) {
  const py::gil_scoped_acquire_simple gil;
  // Asking for a frame allocates, and the caller may hold the tracer's lock.
  const CollectorPause pause;
  std::vector<trace::Site> sites;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (Code& code = code_of(frame); !code.is_library) {
      const int offset = PyFrame_GetLasti(frame);
      if (!code.sites.contains(offset)) {
        const trace::Site site = site_of({code.function, code.file, PyFrame_GetLineNumber(frame)});
        const std::scoped_lock lock(mutex_);
        code.sites.emplace(offset, site);
      }
      sites.push_back(code.sites.at(offset));
      if (sites.size() == limit) break;
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return sites;
}

SourceLines::Code& SourceLines::code_of(PyFrameObject* frame) {
  const auto object =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (const auto known = codes_.find(object.ptr()); known != codes_.end()) return known->second;
  Code code{object, utf8(object.attr("co_name")), utf8(object.attr("co_filename"))};
  code.is_library = std::ranges::any_of(
      library_folders_, [&](const auto& folder) { return code.file.starts_with(folder); });
  // Destroyed after the lock has gone, since letting go of a code object may call Python.
  decltype(codes_) dropped;
  const std::scoped_lock lock(mutex_);
  if (codes_.size() >= kMaxCodes) dropped.swap(codes_);
  return codes_.try_emplace(object.ptr(), std::move(code)).first->second;
}

trace::Place SourceLines::place(trace::Site site) {
  const std::scoped_lock lock(mutex_);
  return site == trace::kNoSite ? trace::Place() : places_[site];
}

trace::Site SourceLines::site_of(const trace::Place& place) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] =
      sites_.try_emplace({place.function, place.file, place.line}, places_.size());
  if (added) places_.push_back(place);
  return entry->second;
}

}  // namespace tarry::python
