#include "python/source_lines.h"

#include <algorithm>

#include "python/bindings.h"
#include "python/cpython.h"
#include "python/interruptions.h"

namespace tarry::python {
namespace {

// Bounds the code objects that are kept alive to be recognised.
constexpr size_t kMaxCodes = 8192;

}  // namespace

trace::Site SourceLines::innermost() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return trace::kNoSite;
  const trace::Site site = innermost(*thread, Owner::Package);
  if (!names_callers) return site;
  const trace::Site caller = innermost(*thread, Owner::User);
  if (caller == site) return site;
  trace::Place called = place(site);
  called.caller = caller;
  return site_of(called);
}

trace::Site SourceLines::innermost(const PyThreadState& thread, Owner first) {
  if (const std::optional<trace::Site> known = innermost_if_known(thread, first)) return *known;
  const std::vector<trace::Site> sites = walk(1, first);
  return sites.empty() ? trace::kNoSite : sites[0];
}

std::vector<trace::Site> SourceLines::stack() {
  if (PyGILState_GetThisThreadState() == nullptr) return {};
  return walk(SIZE_MAX, Owner::Package);
}

// PyTorch lets go of the GIL for each op, and taking it back here would make threads queue for it
// twice an op. A thread's own frames cannot change while it is in C++, so they are read without.
std::optional<trace::Site> SourceLines::innermost_if_known(
    [[maybe_unused]] const PyThreadState& thread, [[maybe_unused]] Owner first) {
#if TARRY_KNOWS_CPYTHON
  const std::scoped_lock lock(mutex_);
  for (auto* frame = cpython::running_frame(thread); frame != nullptr; frame = frame->previous) {
#if PY_MINOR_VERSION >= 12
    if (frame->owner == FRAME_OWNED_BY_CSTACK) continue;
#endif
    const auto code = codes_.find(cpython::code_in(*frame));
    if (code == codes_.end()) break;
    if (code->second.owner < first) continue;
    const auto offset = static_cast<int>(_PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT));
    const auto site = code->second.sites.find(offset);
    if (site == code->second.sites.end()) break;
    return site->second;
  }
#endif
  return std::nullopt;
}

std::vector<trace::Site> SourceLines::walk(size_t limit, Owner first) {
  const py::gil_scoped_acquire_simple gil;
  // Asking for a frame allocates, and the caller may hold the tracer's lock.
  const CollectorPause pause;
  std::vector<trace::Site> sites;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (Code& code = code_of(frame); code.owner >= first) {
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
  const auto is_in = [&](const std::vector<std::string>& folders) {
    return std::ranges::any_of(folders,
                               [&](const auto& each) { return code.file.starts_with(each); });
  };
  code.owner = is_in(folders_.libraries)  ? Owner::Library
               : is_in(folders_.packages) ? Owner::Package
                                          : Owner::User;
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
  const auto [entry, added] = sites_.try_emplace(
      {place.function, place.file, place.line, place.caller, place.is_backward}, places_.size());
  if (added) places_.push_back(place);
  return entry->second;
}

}  // namespace tarry::python
