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
  explicit SourceLines(Folders folders) : folders_(std::move(folders)) {}

  trace::Site innermost();
  // The innermost first.
  std::vector<trace::Site> stack();
  trace::Place place(trace::Site site);
  trace::Site site_of(const trace::Place& place);

  std::atomic<bool> names_callers = false;

 private:
  enum class Owner : uint8_t { Library, Package, User };

  struct Code {
    py::object object;  // held, so that no other takes its address
    std::string function;
    std::string file;
    Owner owner;
    std::unordered_map<int, trace::Site> sites;  // by the offset of an instruction
  };

  // These skip the frames of any owner before `first`.
  trace::Site innermost(const PyThreadState& thread, Owner first);
  std::optional<trace::Site> innermost_if_known(const PyThreadState& thread, Owner first);
  std::vector<trace::Site> walk(size_t limit, Owner first);
  Code& code_of(PyFrameObject* frame);

  Folders folders_;
  // Nothing calls Python while it holds this. Changing `codes_` needs the GIL as well, so that
  // either is enough to read it.
  std::mutex mutex_;
  std::unordered_map<const void*, Code> codes_;
  std::map<std::tuple<std::string, std::string, int, trace::Site, bool>, trace::Site> sites_;
  std::vector<trace::Place> places_;
};

}  // namespace tarry::python
