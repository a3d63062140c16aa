// What is known of the code that cannot be traced. The tables are Python's, in `tarry/_capture`,
// and this asks them once for each type, function and code object of a traced call.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "python/bindings.h"

namespace tarry::python::capture {

// Of a type's instances.
enum class Kind : uint8_t {
  Constant,   // never changes
  Visible,    // all of its state is in attributes and elements, which guards can read
  Singleton,  // visible, apart from a part that never changes, as an enum's member has
  Opaque,     // has state that only C sees, so the call may use only those that it made
  Forbidden,  // leads past the tracer, as a frame does
};

// What an instruction or a C function does, beyond computing a result from its operands.
enum class Action : uint8_t {
  Compute,
  Refuse,
  LoadAttribute,
  StoreAttribute,
  DeleteAttribute,
  LoadItem,
  StoreItem,
  Iterate,
  // Instructions only.
  LoadGlobal,
  StoreGlobal,
  LoadCell,
  StoreCell,
  LoadSuperAttribute,
  Import,
  Call,
  CallWithNames,
  CallUnpacked,
  // C functions only.
  CallGetter,       // a `__getattribute__`
  CallSetter,       // a `__setattr__`
  CallFieldGetter,  // the `__get__` of a C descriptor
  CallFieldSetter,  // its `__set__`
  Construct,        // `type.__call__`
  GetType,
  GetVariables,
  Reduce,  // `object.__reduce_ex__`, with which `copy` takes an instance apart
  Format,
  Query,  // returns a constant that may change, so a guard calls it again
  SeeOffsets,
  View,  // which sees offsets if it is to another dtype
  AddPythonToBackward,
  RunBackward,
};

// How much of an operand C code may look at. Each level includes those above it, up to `Deep`.
enum class Use : char {
  None = '-',
  Type = 't',
  Length = 'l',
  Contents = 'c',  // the elements of a container, but not theirs
  Deep = 'd',      // through all containers
  Mapping = 'm',   // a dictionary's contents, and anything else deeply
  Hashed = 'h',    // deep, and the addresses of objects that hash or print by them
  Address = 'a',
  Constant = 'k',  // the function is pure only if this operand is a constant
  Called = 'f',    // hashed, and may be called
};

struct Rule {
  // The last of `uses` also holds for all further operands.
  Use use_of(size_t operand) const { return Use{uses[std::min(operand, uses.size() - 1)]}; }

  Action action = Action::Refuse;
  std::string uses = "-";
};

struct Instruction {
  Rule rule;
  int top = 0;       // the slot after the last on the stack
  int operands = 0;  // on the stack
  int argument = 0;
  py::object name;
  // Offsets: of the instruction that follows, and of the one that it may jump to, or -1.
  int next = -1;
  int target = -1;
};

// Which of a function's frames are traced.
enum class Tracing : uint8_t {
  Whole,
  CalleesOnly,  // it only passes its arguments on to an op
  None,         // it is Tarry's own bookkeeping
  OptimizerStep,
  GeneratorState,  // none if a checkpoint calls it, which only restores what it has saved
};

struct Code {
  Tracing tracing = Tracing::Whole;
  std::vector<Instruction> instructions;  // by half their offset
};

class Rules {
 public:
  Rules();

  Kind kind_of(PyTypeObject* type);
  bool is_constant(PyObject* value);
  // For a C function or a class. `identity` is the same for all that have the same rule.
  const Rule& rule_of(PyObject* callable, const void* identity);
  // Whether reading a C descriptor of a tensor depends only on what a guard knows of the tensor.
  bool is_pure_field(PyObject* descriptor) {
    return rule_of(descriptor, descriptor).action != Action::Refuse;
  }
  std::shared_ptr<const Code> code_of(PyObject* code);
  std::string name_of(PyObject* callable) const;

  const py::module_ bytecode;
  const py::module_ functions;
  const py::module_ objects;

 private:
  std::unordered_map<PyTypeObject*, Kind> kinds_;
  std::unordered_map<const void*, Rule> rules_;
  std::unordered_map<PyObject*, std::shared_ptr<const Code>> codes_;
  std::unordered_set<PyObject*> constants_;  // the tuples that take long to go through
  std::vector<py::object> held_;             // so that no address above is reused
};

// The object that a C function is a method of, or null.
PyObject* receiver_of(PyObject* function);

void bind_rules(py::module_& module);

}  // namespace tarry::python::capture
