// What the engine needs from the process around it, so that it depends on neither PyTorch nor LLVM.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "runtime/packed_weights.h"

namespace tarry::cpu {

// The processor that code is generated for.
struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_sleef = false;            // whether generated code may call SLEEF at this vector width
  bool multiplies_bfloat16 = false;  // whether it has bfloat16 instructions that the library uses
};

// Machine code that is loaded and can be called.
struct Module {
  std::vector<void*> functions;
  std::shared_ptr<void> code;  // unloads it when the last owner goes
};

class Jit {
 public:
  virtual ~Jit() = default;
  virtual Target target() = 0;
  // Names all that the machine code depends on besides its source, for the disk cache's keys.
  virtual std::string identity() = 0;
  // Returns an object file.
  virtual std::string compile(const std::string& llvm_ir) = 0;
  // The module's functions are in the order of `names`.
  virtual Module load(const std::vector<std::string>& objects,
                      const std::vector<std::string>& names) = 0;
};

// The calling thread's team: itself and the worker threads that it may wake.
class Threads {
 public:
  virtual ~Threads() = default;
  virtual int count() const = 0;
  // Calls `work(i)` for each i below `count()`, in parallel if it can. Rethrows what a call throws.
  virtual void run(const std::function<void(int)>& work) const = 0;
};

struct ArrayType {
  ir::DType dtype;
  ir::Dims shape;
  ir::Dims strides;  // in elements; that of an extent of 1 is arbitrary, and often 0
};

// Computes a primitive that is never fused, such as a product, for fixed operand layouts. It has
// no state, so several threads may run it at once.
struct Routine {
  struct Frame {
    std::span<std::byte* const> operands;
    std::span<std::byte* const> results;      // where to write, unless `allocates_results`
    std::span<runtime::BufferRef> allocated;  // where to put the results if so
    // The cache for packed copies of operand 1. Null if that operand may change.
    runtime::PackedWeights* packed_weights = nullptr;
  };
  std::function<void(const Frame&)> run;
  // An upper estimate of what a run allocates besides its results and each thread's Workspace.
  int64_t scratch_bytes = 0;
};

// These primitives allocate their own results, because the library's versions of them do.
inline bool allocates_results(ir::Prim prim) {
  return prim >= ir::Prim::Convolution && prim <= ir::Prim::Fft;
}

// Supplies the routines that the engine does not have itself.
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
