#include "python/interruptions.h"

#include <algorithm>
#include <utility>

#if PY_MINOR_VERSION >= 13
// Still exported, but no longer in a public header.
extern "C" int _PyOS_IsMainThread();
#endif

namespace tarry::python {
namespace {

thread_local bool is_deferring = false;

// The C module behind `signal`, whose own functions are Python, and would run handlers.
py::module_ signals() { return py::module_::import("_signal"); }

// Python runs handlers on the main thread alone.
bool runs_handlers_here() { return _PyOS_IsMainThread() != 0; }

// Python's `signal` also replaces the system's record, with its flags and any native handler.
void set_handler(int signal, const py::object& handler) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  signals().attr("signal")(signal, handler);
  sigaction(signal, &action, nullptr);
}

}  // namespace

struct Deferral::Arrivals {
  bool is_over = false;
  std::vector<int> signals;
};

void Deferral::begin() {
  if (std::exchange(is_deferring, true)) return;
  is_outermost_ = true;
  try {
    if (runs_handlers_here()) replace_handlers();
  } catch (...) {
    end();
    throw;
  }
  pause_.emplace();
}

void Deferral::replace_handlers() {
  const py::object get_handler = signals().attr("getsignal");
  const py::object raises_interrupt = signals().attr("default_int_handler");
  for (int signal = 1; signal < NSIG; ++signal) {
    const py::object handler = get_handler(signal);
    if (PyCallable_Check(handler.ptr()) == 0 || handler.is(raises_interrupt)) continue;
    if (!arrivals_) arrivals_ = std::make_shared<Arrivals>();
    // Code that saves the current handler, and restores it later, may bring this one back.
    const py::cpp_function stand_in(
        [handler, arrivals = arrivals_](int number, const py::object& frame) {
          if (arrivals->is_over) {
            handler(number, frame);
          } else if (std::ranges::count(arrivals->signals, number) == 0) {
            arrivals->signals.push_back(number);
          }
        });
    set_handler(signal, stand_in);
    replaced_.push_back({signal, handler, stand_in});
  }
}

void Deferral::end() {
  if (!std::exchange(is_outermost_, false)) return;
  is_deferring = false;
  pause_.reset();
  if (!arrivals_) return;
  std::exception_ptr first_error;
  const auto succeeds = [&](const auto& step) {
    try {
      step();
      return true;
    } catch (const py::error_already_set&) {
      if (!first_error) first_error = std::current_exception();
      return false;
    }
  };
  const std::vector<Replaced> replaced = std::exchange(replaced_, {});
  for (const Replaced& each : replaced) {
    if (!signals().attr("getsignal")(each.signal).is(each.stand_in)) continue;
    // Setting a handler first runs those that are due, and gives up if one of them raises. Should
    // that happen twice, the stand-in stays, and passes its calls on.
    const auto restore = [&] { set_handler(each.signal, each.handler); };
    if (!succeeds(restore)) succeeds(restore);
  }
  const std::shared_ptr<Arrivals> arrivals = std::move(arrivals_);
  arrivals->is_over = true;
  const py::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int signal : arrivals->signals) {
    const py::object& handler = std::ranges::find(replaced, signal, &Replaced::signal)->handler;
    succeeds([&] { handler(signal, frame ? frame : py::none()); });
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace tarry::python
