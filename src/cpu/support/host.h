// What the engine needs from the process around it, so that it depends on neither PyTorch nor LLVM.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "runtime/derivatives.h"

namespace tarry::cpu {

struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_sleef = false;            // whether modules may call SLEEF's functions of that width
  bool multiplies_bfloat16 = false;  // with instructions that the library uses
};

struct Module {
  std::vector<void*> functions;
  std::shared_ptr<void> code;  // unloads when the last owner goes
};

class Jit {
 public:
  virtual ~Jit() = default;
  virtual Target target() = 0;
  // All that the machine code depends on besides its source.
  virtual std::string identity() = 0;
  // Gives an object file.
  virtual std::string compile(const std::string& llvm_ir) = 0;
  virtual Module load(const std::vector<std::string>& objects,
                      const std::vector<std::string>& names) = 0;
};

class Threads {
 public:
  virtual ~Threads() = default;
  virtual int count() const = 0;
  // Calls `work(i)` for each i below `count()`, at once where it can.
  virtual void run(const std::function<void(int)>& work) const = 0;
};

struct ArrayType {
  ir::DType dtype;
  ir::Dims shape;
  ir::Dims strides;
};

// A primitive that is kept whole, prepared for given operand layouts.
struct Routine {
  struct Frame {
    std::span<std::byte* const> operands;
    std::span<std::byte* const> results;         // where to write, unless the routine allocates
    std::span<runtime::BufferRef> allocated;     // what to fill, if it does
    runtime::Derivatives* of_weights = nullptr;  // operand 1's, if the program only reads it
  };
  std::function<void(const Frame&)> run;
};

// These bring their own memory, because the libraries behind them do.
inline bool allocates_results(ir::Prim prim) {
  return prim >= ir::Prim::Convolution && prim <= ir::Prim::Fft;
}

class Library {
 public:
  virtual ~Library() = default;
  virtual Routine prepare(const ir::Node& node, std::vector<ArrayType> operands,
                          std::vector<ir::Type> results) const = 0;
};

struct Host {
  Jit& jit;
  const Threads& threads;
  const Library& library;
};

}  // namespace tarry::cpu
