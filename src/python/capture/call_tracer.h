// Runs one call with a trace function, which sees the operands of each instruction before it runs.
//
// Nothing is trusted by default. An instruction, a C function or a C type that has no rule ends the
// tracing with a refusal, and the call then goes on untraced. The approach follows MAGPY (Zhang et
// al., USENIX ATC 2024), which also builds guards from a monitored run.
#pragma once

#include "python/capture/operations.h"
#include "python/interruptions.h"

namespace tarry::python::capture {

class CallTracer {
 public:
  // `listener` has `enter_step`, `leave_step` and `run_backward`.
  explicit CallTracer(py::object listener) : listener_(std::move(listener)) {}

  // `roots` has the function, its arguments, its keyword arguments, and anything else that C code
  // may hand to it. Returns or raises what the function does.
  py::object run(const py::list& roots);

  Rules rules;
  std::optional<std::string> refusal;
  // These are complete after `run`, if there is no refusal.
  std::optional<AccessLog> log;
  std::optional<Operations> operations;

 private:
  struct Frame {
    PyFrameObject* frame;
    std::shared_ptr<const Code> code;
    PyObject* globals = nullptr;
    PyObject* builtins = nullptr;
    int offset = -1;  // of the last instruction, or -1 if any may follow
    Outcome outcome;  // of that instruction
  };

  static int on_event(PyObject* self, PyFrameObject* frame, int event, PyObject* argument);
  void start(const py::list& roots);
  void finish();
  void stop_tracing();
  // Runs `work`, and keeps the reason if it refuses or fails. Only an interruption is thrown on.
  void attempt(const std::function<void()>& work);

  void enter(PyFrameObject* frame);
  void read_function(Frame& frame);
  void leave(PyObject* result);
  void step();
  Outcome before(const Instruction& instruction, const Frame& frame, Operands operands);
  Outcome call_unpacked(Operands operands, bool has_keywords);

  const py::object listener_;
  Deferral deferral_;
  aten::CallKey::Words modes_;
  std::vector<Frame> frames_;
  int untraced_depth_ = 0;
  bool is_tracing_ = false;
  bool is_in_step_ = false;
};

}  // namespace tarry::python::capture
