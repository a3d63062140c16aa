// Finds the lines of the user's program that an op came from, and numbers them as sites.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <unordered_map>

#include "python/bindings.h"

namespace tarry::python {

// Any thread may call it, with or without the GIL.
class SourceLines {
 public:
  // Frames whose file starts with one of `library_folders` are not the user's.
  explicit SourceLines(std::vector<std::string> library_folders)
      : library_folders_(std::move(library_folders)) {}

  trace::Site innermost();
  // The innermost first.
  std::vector<trace::Site> stack();
  trace::Place place(trace::Site site);
  trace::Site site_of(const trace::Place& place);

 private:
  struct Code {
    py::object object;  // held, so that no other takes its address
    std::string function;
    std::string file;
    bool is_library;
    std::unordered_map<int, trace::Site> sites;  // by the offset of an instruction
  };

  std::optional<trace::Site> innermost_if_known(const PyThreadState& thread);
  std::vector<trace::Site> walk(size_t limit);
  Code& code_of(PyFrameObject* frame);

  std::vector<std::string> library_folders_;
  // Nothing calls Python while it holds this. Changing `codes_` needs the GIL as well, so that
  // either is enough to read it.
  std::mutex mutex_;
  std::unordered_map<const void*, Code> codes_;
  std::map<std::tuple<std::string, std::string, int>, trace::Site> sites_;
  std::vector<trace::Place> places_;
};

}  // namespace tarry::python
