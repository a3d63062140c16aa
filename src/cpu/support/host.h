// What the engine needs from the process around it, so that it depends on neither PyTorch nor LLVM.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cpu/support/targets.h"
#include "ir/graph.h"
#include "runtime/packed_weights.h"

namespace tarry::cpu {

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
  // Calls `work(i)` for each i below `count()`, in parallel if it can. The first call on the
  // calling thread is `work(0)`. Rethrows what a call throws. Only team.h should use this.
  virtual void run(const std::function<void(int)>& work) const = 0;
};

struct ArrayType {
  ir::DType dtype;
  ir::Dims shape;
  ir::Dims strides;  // in elements; that of an extent of 1 is arbitrary, and often 0
};

// Tells apart the packed copies that different methods make of the same weights.
enum class PackedKind : uint8_t { Panels, Winograd };

// The weights of a matmul or convolution in one run: operand 1, and any scales and zero points
// that follow it. If they do not change from run to run, they can be kept packed. A routine
// either finds a packed copy, or loads the weights before it reads them.
class Weights {
 public:
  // Writes `bytes` of one of the weights back from their packed copy.
  struct Unpacker {
    runtime::Unpack run;
    int64_t bytes = 0;
  };
  struct Packing {
    std::span<const int64_t> key;  // all that `pack` depends on, besides the weights' values
    int64_t bytes;                 // the most that it allocates
    bool are_integers = false;
    bool are_narrowed = false;  // to a smaller dtype
    std::function<runtime::BufferRef()> pack;
    std::function<Unpacker(size_t weight)> unpacker;  // gives an empty one if there is no way back
  };

  virtual ~Weights() = default;
  virtual bool may_be_kept() const = 0;
  // Whether a packed copy would take the weights' place in memory, or the user has asked for one.
  virtual bool is_free_to_keep() const = 0;
  // The packed copy, if there is one or it is time to make one. Requires `may_be_kept`. If the
  // routine has called `load` already, the copy never takes the place of the weights.
  virtual runtime::BufferRef find(const Packing& packing) = 0;
  // Gives the weights valid addresses in the frame. `find` does that before it calls `pack`.
  virtual void load() = 0;
  // Whether a compiled model's file has a copy of that kind.
  virtual bool is_stored(PackedKind) const { return false; }
  // Whether the routine must use a packed copy, since a compiled model stores no other.
  virtual bool must_be_packed() const { return false; }
  // Whether the routine is to stop once it has called `find`. It may then have no other operands.
  virtual bool is_only_being_packed() const { return false; }
};

// The loop nest that follows a matmul, to be run on each block of its result while that is in the
// cache. Rows are counted through the whole batch. A routine runs it on all the blocks or on none.
class Epilogue {
 public:
  virtual ~Epilogue() = default;
  virtual void run(int64_t row, int64_t rows, int64_t column, int64_t columns) const = 0;
};

class JointWork;
class UndoLog;

// Computes a primitive that is never fused, such as a matmul, for fixed operand layouts. It has
// no state, so several threads may run it at once.
struct Routine {
  struct Frame {
    std::span<std::byte* const> operands;
    std::span<std::byte* const> results;      // where to write, unless the library allocates them
    std::span<runtime::BufferRef> allocated;  // where to put the results if so
    Weights* weights = nullptr;               // set for matmuls and forward convolutions
    const Epilogue* epilogue = nullptr;
    JointWork* joint_work = nullptr;  // if set, a matmul may leave its tasks there
    UndoLog* undo = nullptr;          // if set, a scatter saves there what it overwrites
  };
  std::function<void(const Frame&)> run;
  // An upper estimate of what a run allocates besides its results and each thread's Workspace.
  int64_t scratch_bytes = 0;
  int64_t work = 0;           // an estimate, in vector instructions
  bool uses_library = false;  // and so the library's threads
};

// The results of these primitives are allocated in mid-run, because the library's versions of them
// allocate their own.
inline bool allocates_results(ir::Prim prim) {
  using enum ir::Prim;
  return prim == Convolution || prim == ConvolutionBackward || prim == Attention ||
         prim == AttentionBackward || prim == MaxPool || prim == MaxPoolBackward || prim == Sort ||
         prim == Fft;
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
