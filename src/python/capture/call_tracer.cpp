#include "python/capture/call_tracer.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <pybind11/stl.h>
#include <torch/csrc/PyInterpreter.h>

#include "aten/device/device.h"
#include "ir/text.h"
#include "python/cpython.h"
#include "trace/tape/dry_run.h"

namespace tarry::python::capture {
namespace {

const Location kCellContents{Place::Field, offsetof(PyCellObject, ob_ref)};

aten::CallKey::Words current_modes() {
  aten::CallKey key(0);
  key.add_modes();
  key.add_integer(static_cast<int64_t>(at::SavedTensorDefaultHooks::get_tls_state().stack.size()));
  using at::impl::PythonTorchFunctionTLS;
  for (int64_t i = 0; i < PythonTorchFunctionTLS::stack_len(); ++i) {
    const PyObject* const mode = PythonTorchFunctionTLS::get_stack_at(i)->ptr(getPyInterpreter());
    key.add_integer(reinterpret_cast<intptr_t>(mode));
  }
  return key.words();
}

// CPython gives no event for a few instructions that read nothing, such as the end of a loop.
bool can_follow(const Code& code, int previous, int offset, int skips = 4) {
  const Instruction& last = code.instructions[previous / 2];
  // An exception that is raised again has no event of its own.
  if (last.next < 0) return true;
  // An argument's extension and its instruction may each have an event.
  if (offset > previous && offset < last.next) return true;
  return std::ranges::any_of(std::array{last.next, last.target}, [&](int next) {
    if (next < 0 || next / 2 >= std::ssize(code.instructions)) return false;
    const Instruction& skipped = code.instructions[next / 2];
    if (offset >= next && offset < skipped.next) return true;
    return skips > 0 && skipped.rule.action == Action::Compute && skipped.operands == 0 &&
           can_follow(code, next, offset, skips - 1);
  });
}

// A call's operands start with the callable. A null stands for the `self` that it does not have.
c10::SmallVector<PyObject*, 8> without_nulls(Operands operands) {
  c10::SmallVector<PyObject*, 8> present;
  std::ranges::remove_copy(operands, std::back_inserter(present), nullptr);
  return present;
}

}  // namespace

py::object CallTracer::run(const py::list& roots) {
  deferral_.begin();
  py::object result;
  try {
    attempt([&] { start(roots); });
    result = py::reinterpret_steal<py::object>(
        PyObject_Call(roots[0].ptr(), roots[1].ptr(), roots[2].ptr()));
    if (!result) throw py::error_already_set();
    if (!refusal) attempt([&] { finish(); });
  } catch (...) {
    stop_tracing();
    throw;
  }
  stop_tracing();
  return result;
}

void CallTracer::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const trace::CaptureRefused& refused) {
    refusal = refused.why();
  } catch (const std::exception& error) {
    // The function must not fail for the tracer's sake, but Ctrl-C must reach it.
    const std::string_view what = error.what();
    refusal = concat("tracing it failed: ", what.substr(0, what.find('\n')));
    PyErr_Clear();
    const auto* const raised = dynamic_cast<const py::error_already_set*>(&error);
    if (raised != nullptr && !raised->matches(PyExc_Exception)) {
      stop_tracing();
      throw;
    }
  }
  if (refusal) stop_tracing();
}

void CallTracer::start(const py::list& roots) {
  if (TARRY_KNOWS_CPYTHON == 0)
    throw trace::CaptureRefused("this build of Python cannot be traced");
  // Where a program has turned the collector off, all of its objects would be among the youngest.
  static const py::handle collect = standard("gc", "collect");
  collect(0);
  modes_ = current_modes();
  log.emplace(rules, roots);
  operations.emplace(rules, *log);
  operations->on_backward = [this](PyObject* tensors, bool keeps_graph) {
    listener_.attr("run_backward")(py::handle(tensors), keeps_graph);
  };
  const std::array names{rules.name_of(roots[0].ptr()), std::string("args"), std::string("kwargs")};
  for (size_t i = 0; i < roots.size(); ++i)
    log->label(roots[i].ptr(), i < names.size() ? names[i] : "mode");
  for (const py::handle each : rules.functions.attr("REGISTRIES")) log->query(each.ptr());
  const Outcome outcome =
      call_unpacked(std::array{roots[0].ptr(), roots[1].ptr(), roots[2].ptr()}, true);
  frames_.push_back({.frame = nullptr, .outcome = outcome});
  if (outcome.is_cached) refuse_here("it is a cached function");

  // Python 3.12 has events for instructions only if some frame wanted them beforehand.
  if (PyFrameObject* const caller = PyEval_GetFrame();
      PY_MINOR_VERSION == 12 && caller != nullptr) {
    if (!cpython::trace_instructions(caller)) throw py::error_already_set();
    cpython::trace_lines(caller);
  }
  PyEval_SetTrace(&on_event, py::capsule(this).ptr());
  is_tracing_ = true;
}

void CallTracer::finish() {
  const bool was_replaced = PyThreadState_Get()->c_tracefunc != &on_event;
  if (was_replaced || frames_.size() != 1)
    refuse_here("another trace function was set while it ran");
  PyEval_SetTrace(nullptr, nullptr);
  is_tracing_ = false;
  if (current_modes() != modes_) refuse_here("it leaves one of PyTorch's modes changed");
  log->finish();
}

void CallTracer::stop_tracing() {
  if (std::exchange(is_tracing_, false) && PyThreadState_Get()->c_tracefunc == &on_event) {
    for (const Frame& each : frames_) {
      if (each.frame != nullptr) cpython::trace_lines(each.frame);
    }
    PyEval_SetTrace(nullptr, nullptr);
  }
  frames_.clear();
  deferral_.end();
}

int CallTracer::on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) {
  auto& self = *static_cast<CallTracer*>(PyCapsule_GetPointer(capsule, nullptr));
  if (self.untraced_depth_ > 0) {
    self.untraced_depth_ += int{event == PyTrace_CALL} - int{event == PyTrace_RETURN};
    return 0;
  }
  try {
    self.attempt([&] {
      if (event == PyTrace_CALL) return self.enter(frame);
      if (self.frames_.back().frame != frame)
        refuse_here("the tracer missed the start of a function");
      if (event == PyTrace_OPCODE) self.step();
      if (event == PyTrace_RETURN) self.leave(argument);
      if (event == PyTrace_EXCEPTION) {
        self.frames_.back().offset = -1;
        self.frames_.back().outcome.is_cached = false;
      }
    });
    return 0;
  } catch (py::error_already_set& interruption) {
    interruption.restore();
    return -1;
  }
}

void CallTracer::enter(PyFrameObject* frame) {
  const auto object =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  // Under a capture, the device itself is running a decomposition.
  std::shared_ptr<const Code> code =
      trace::DryRun::current() ? nullptr : rules.code_of(object.ptr());
  const auto is_for_checkpoint = [&] {
    return rules.bytecode.attr("is_for_checkpoint")(py::handle(reinterpret_cast<PyObject*>(frame)))
        .cast<bool>();
  };
  if (!code || code->tracing == Tracing::None ||
      (code->tracing == Tracing::GeneratorState && is_for_checkpoint())) {
    untraced_depth_ = 1;
    return;
  }
  Frame& entered = frames_.emplace_back(Frame{frame, std::move(code)});
  if (entered.code->tracing == Tracing::CalleesOnly) return;
  entered.offset = PyFrame_GetLasti(frame);
  read_function(entered);
  if (entered.code->tracing == Tracing::OptimizerStep) {
    if (std::exchange(is_in_step_, true)) refuse_here("it steps one optimizer within another");
    PyObject* const* const slots = cpython::slots_of(frame);
    const py::handle optimizer = PyCell_Check(slots[0]) ? PyCell_GET(slots[0]) : slots[0];
    if (slots[1] != Py_None) refuse_here("it gives an optimizer's step a closure");
    listener_.attr("enter_step")(py::handle(cpython::function_of(frame)), optimizer);
    log->enter_optimizer_step(optimizer.attr("param_groups"));
  }
  if (!cpython::trace_instructions(frame)) throw py::error_already_set();
}

void CallTracer::read_function(Frame& frame) {
  PyObject* const function = cpython::function_of(frame.frame);
  const auto* const fields = reinterpret_cast<PyFunctionObject*>(function);
  frame.globals = fields->func_globals;
  frame.builtins = fields->func_builtins;
  if (log->node_of(function) == AccessLog::kNotOld) return;

  const auto read = [&](size_t offset, const char* name) {
    return log->read(function, field_at(offset, name));
  };
  const py::object code = read(offsetof(PyFunctionObject, func_code), "__code__");
  log->label(read(offsetof(PyFunctionObject, func_globals), "__globals__").ptr(), "");
  log->label(read(offsetof(PyFunctionObject, func_builtins), "__builtins__").ptr(), "");
  operations->use(read(offsetof(PyFunctionObject, func_defaults), "__defaults__").ptr(),
                  Use::Contents);
  operations->use(read(offsetof(PyFunctionObject, func_kwdefaults), "__kwdefaults__").ptr(),
                  Use::Contents);
  const py::object cells = read(offsetof(PyFunctionObject, func_closure), "__closure__");
  operations->use(cells.ptr(), Use::Contents);
  const auto label = [&](PyObject* const* objects, const py::tuple& names, size_t count) {
    for (size_t i = 0; i < count; ++i) log->label(objects[i], names[i].cast<std::string>());
  };
  if (cells) label(PySequence_Fast_ITEMS(cells.ptr()), code.attr("co_freevars"), py::len(cells));
  if (frames_.size() == 2)
    label(cpython::slots_of(frame.frame), code.attr("co_varnames"),
          code.attr("co_argcount").cast<size_t>());
}

// `result` is null if the function raises. A generator leaves at each `yield`.
void CallTracer::leave(PyObject* result) {
  const Frame left = std::move(frames_.back());
  frames_.pop_back();
  cpython::trace_lines(left.frame);
  if (left.code->tracing != Tracing::CalleesOnly && result != nullptr && left.offset >= 0) {
    const int offset = PyFrame_GetLasti(left.frame);
    if (offset != left.offset && !can_follow(*left.code, left.offset, offset))
      refuse_here("the tracer missed an instruction");
  }
  if (left.code->tracing == Tracing::OptimizerStep) {
    is_in_step_ = false;
    if (result == nullptr) refuse_here("an optimizer's step failed");
    listener_.attr("leave_step")(log->leave_optimizer_step());
  }
  operations->use(result, frames_.back().outcome.callee_results);
}

void CallTracer::step() {
  Frame& frame = frames_.back();
  if (frame.code->tracing == Tracing::CalleesOnly) return;
  log->spend(1);
  const int offset = PyFrame_GetLasti(frame.frame);
  // From 3.13, another thread that runs the same code turns its events off.
  if (frame.offset >= 0 && !can_follow(*frame.code, frame.offset, offset))
    refuse_here("the tracer missed an instruction");
  frame.offset = offset;
  const Instruction& instruction = frame.code->instructions.at(offset / 2);
  PyObject* const* const top = cpython::slots_of(frame.frame) + instruction.top;
  if (frame.outcome.is_cached) log->add_kept(top[-1], "a cached result");
  frame.outcome = before(instruction, frame, {top - instruction.operands, top});
}

Outcome CallTracer::before(const Instruction& instruction, const Frame& frame, Operands operands) {
  PyObject* const name = instruction.name.ptr();
  const auto cell = [&] { return cpython::slots_of(frame.frame)[instruction.argument]; };
  switch (instruction.rule.action) {
    case Action::Compute: return operations->use_all(instruction.rule, operands);
    case Action::Iterate:
      operations->use(operands[0], Use::Contents);
      // What a generator yields goes straight to the loop, and not through C code.
      return {PyGen_CheckExact(operands[0]) ? Use::None : Use::Hashed};
    case Action::LoadAttribute: operations->load_attribute(operands[0], name); break;
    case Action::LoadSuperAttribute:
      if (operands[0] != reinterpret_cast<PyObject*>(&PySuper_Type))
        refuse_here("`super` is replaced");
      operations->load_inherited(operands[1], operands[2], name);
      break;
    case Action::StoreAttribute: operations->store_attribute(operands[1], name, operands[0]); break;
    case Action::DeleteAttribute: operations->store_attribute(operands[0], name, nullptr); break;
    case Action::LoadItem: {
      // `in` has the container last.
      const size_t container = instruction.argument;
      if (container == 1 && !PyDict_Check(operands[1]))
        return operations->use_all(instruction.rule, operands);
      return operations->load_item(operands[container], operands[1 - container]);
    }
    case Action::StoreItem: return operations->store_item(operands[1], operands[2], operands[0]);
    case Action::LoadGlobal: operations->load_global(frame.globals, frame.builtins, name); break;
    case Action::StoreGlobal: log->write_item(frame.globals, name, operands[0]); break;
    case Action::LoadCell: log->read(cell(), kCellContents); break;
    case Action::StoreCell:
      log->write(cell(), kCellContents, operands.empty() ? nullptr : operands[0]);
      break;
    case Action::Import:
      operations->import(frame.globals, frame.builtins, name, operands[0]);
      break;
    case Action::CallWithNames: operands = operands.first(operands.size() - 1); [[fallthrough]];
    case Action::Call: {
      const auto present = without_nulls(operands);
      return operations->call(present[0], Operands(present).subspan(1));
    }
    case Action::CallUnpacked:
      return call_unpacked(without_nulls(operands), instruction.argument != 0);
    default:
      refuse_here(concat("it runs the instruction ", instruction.name.cast<std::string>(),
                         ", which is not traced,"));
  }
  return {};
}

// The callable, its arguments, and perhaps a dictionary of more.
Outcome CallTracer::call_unpacked(Operands operands, bool has_keywords) {
  std::vector<PyObject*> arguments;
  // A subclass, such as `torch.Size`, gives its elements unless it has an `__iter__` of its own.
  const getiterfunc iterate = Py_TYPE(operands[1])->tp_iter;
  const bool is_listed = (PyTuple_Check(operands[1]) && iterate == PyTuple_Type.tp_iter) ||
                         (PyList_Check(operands[1]) && iterate == PyList_Type.tp_iter);
  operations->use(operands[1], is_listed ? Use::Contents : Use::Hashed);
  if (has_keywords) operations->use(operands[2], Use::Contents);
  if (!is_listed) {
    // The arguments are not known yet.
    operations->use(operands[0], Use::Called);
    if (has_keywords) operations->use(operands[2], Use::Deep);
    return {Use::Called};
  }
  list_elements(operands[1], arguments);
  if (has_keywords) {
    for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(operands[2]))
      arguments.push_back(value.ptr());
  }
  return operations->call(operands[0], arguments);
}

}  // namespace tarry::python::capture
