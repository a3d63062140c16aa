// What runs a graph, and what a graph may call.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "runtime/buffer.h"

namespace tarry::runtime {

// A run-time scalar: an offset, an integer, or the bits of a double.
using RuntimeScalar = int64_t;

// One argument of a custom op, or one tensor of a list. It is None if it has none of the three.
struct NamedArgument {
  std::string name;
  int operand = -1;
  std::optional<ir::Type> type;  // of a number or a list of them, which are s64, f64 or pred
  ir::Dims numbers;              // each as its bits
  std::optional<std::string> text;
};

// The callee of every HostCall.
class HostOp : public ir::Callee {
 public:
  // `storages` are the starts of the operands' storages, and `runtime_scalars` their offsets
  // followed by the scalars. Mutates operands in place, and fills `results` with unshared buffers.
  virtual void call(std::span<std::byte* const> storages, const RuntimeScalar* runtime_scalars,
                    std::span<BufferRef> results) const = 0;
};

struct CheckFailed : std::runtime_error {
  explicit CheckFailed(int origin = -1)
      : std::runtime_error("a run-time check failed"), origin(origin) {}
  int origin;  // of the check's node, if that is known
};

// The device or its compiler failed, as opposed to the user's program.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
  bool is_out_of_memory = false;
};

// A kernel or a call within a program.
struct StepInfo {
  std::string name;
  std::vector<int> origins;  // of the nodes that it computes
};

// Must call `body`, which runs the step.
using Monitor = std::function<void(const StepInfo& step, const std::function<void()>& body)>;

// In bytes.
struct MemoryUse {
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t aliased = 0;  // outputs that take an input's place
  int64_t temporaries = 0;
};

// Sees each host call of a run, so that a second attempt at it need not repeat them.
class Journal {
 public:
  virtual ~Journal() = default;
  virtual void call(const HostOp& op, int origin, std::span<std::byte* const> storages,
                    const RuntimeScalar* runtime_scalars, std::span<BufferRef> results) = 0;
  // The device runs collectives itself, and their results are not kept.
  virtual void note_collectives() = 0;
};

struct Arguments {
  // A donated input is left null, and one that had to move to the device is left there.
  std::span<BufferRef> inputs;
  std::span<const RuntimeScalar> runtime_scalars;
  Monitor monitor;  // optional
  Journal* journal = nullptr;
  int device = 0;
  // Optional. Tells the caller at once that an input has been replaced by another buffer with the
  // same contents, so that it can let the old one go.
  std::function<void(int input)> replaced;
  // Optional, by output: memory of its size, in which the program may compute it.
  std::span<const BufferRef> outputs;

  void call(const HostOp& op, int origin, std::span<std::byte* const> storages,
            int64_t first_runtime_scalar, std::span<BufferRef> results) const {
    const RuntimeScalar* own = runtime_scalars.data() + first_runtime_scalar;
    journal != nullptr ? journal->call(op, origin, storages, own, results)
                       : op.call(storages, own, results);
  }
};

// A program that a device has been given, and may not have finished.
class Launch {
 public:
  virtual ~Launch() = default;

  // Has `notify` called, on any thread, once `wait` would not block.
  virtual void when_done(std::function<void()> notify) = 0;
  // Throws DeviceError. False if a check failed: the output that replaces a donated input then has
  // that input's value, here and in the launches that came after this one.
  virtual bool wait() = 0;

  std::vector<BufferRef> outputs;  // later launches may take them at once
};

// An operation between devices, which the compiler has added.
struct AddedCollective {
  std::string name;
  ir::Type type;  // of one device's result
  int origin = -1;
};

// In bytes.
struct DeviceMemory {
  int64_t in_use = 0;
  int64_t peak = 0;
  int64_t reserved = 0;
  std::optional<int64_t> limit;
};

class Executable {
 public:
  virtual ~Executable() = default;

  // If a check or a host call fails, it throws and leaves every input its value.
  virtual std::vector<BufferRef> run(const Arguments& arguments) const = 0;
  virtual MemoryUse memory() const = 0;

  // Like `run`, but it waits for nothing, not even for the launch that it comes `after`. Only
  // for one that `can_launch`, which one with work for the host cannot.
  virtual std::shared_ptr<Launch> launch(const Arguments& /*arguments*/,
                                         const Launch* /*after*/) const {
    return nullptr;
  }
  virtual bool can_launch() const { return false; }
  // Whether its device's memory is limited, and has yet to prove enough for it.
  virtual bool may_not_fit() const { return false; }
  // By output, if several devices run it.
  virtual std::span<const ir::Sharding* const> shardings() const { return {}; }
  virtual std::vector<AddedCollective> collectives() const { return {}; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  // The graph has its failures hoisted. The program may overwrite input i if `donatable[i]`, and
  // has an output for each such i, in order. It takes any runtime scalars, but may be quicker with
  // the like of `sample`.
  virtual std::shared_ptr<const Executable> compile(ir::Graph graph,
                                                    const std::vector<bool>& donatable,
                                                    std::span<const RuntimeScalar> sample) = 0;
  virtual void clear_caches() = 0;
  // Whether its programs run in the host's memory, where a host call moves no data.
  virtual bool is_on_host() const { return false; }
  // How many run a sharded program together.
  virtual int processes() const { return 1; }
  // Nothing, if it knows no more than the sizes of the tensors tell.
  virtual std::optional<DeviceMemory> memory(int /*device*/) const { return {}; }
  virtual void reset_peak_memory(int /*device*/) {}
};

}  // namespace tarry::runtime
