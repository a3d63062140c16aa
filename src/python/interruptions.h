// Python can run the user's code between any two bytecodes: a signal handler, or a finalizer that
// the garbage collector calls. Such code may read tensors. Tarry calls Python at a few times when
// they cannot be read, and these classes keep that code out until they can.
#pragma once

#include <csignal>
#include <memory>
#include <optional>
#include <vector>

#include "python/bindings.h"

namespace tarry::python {

// Stops the garbage collector while it lives. It is made and destroyed with the GIL.
class CollectorPause {
 public:
  CollectorPause() : was_enabled_(PyGC_Disable() != 0) {}
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_;
};

// Between `begin` and `end`, which need the GIL, the collector is stopped and signals for the
// user's handlers are only noted. Python's own handler for Ctrl-C stays, since it only raises, and
// must be able to stop a custom op that hangs.
class Deferral {
 public:
  // First runs the handlers of signals that have come already. If one raises, nothing has begun.
  void begin();
  // Runs the handlers of the signals that were noted, and throws the first exception of theirs.
  void end();

 private:
  struct Replaced {
    int signal;
    py::object handler;
    py::object stand_in;
  };
  struct Arrivals;

  void replace_handlers();

  bool is_outermost_ = false;
  std::optional<CollectorPause> pause_;
  std::vector<Replaced> replaced_;
  std::shared_ptr<Arrivals> arrivals_;
};

}  // namespace tarry::python
