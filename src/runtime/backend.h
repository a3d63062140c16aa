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
using Word = int64_t;

// The callee of every HostCall.
class HostOp : public ir::Callee {
 public:
  // `storages` are the starts of the operands' storages, and `words` their offsets followed by
  // the scalars. Mutates operands in place, and fills `results` with unshared buffers.
  virtual void call(std::span<std::byte* const> storages, const Word* words,
                    std::span<BufferRef> results) const = 0;
};

struct CheckFailed : std::runtime_error {
  CheckFailed() : std::runtime_error("a run-time check failed") {}
};

// The device or its compiler failed, as opposed to the user's program.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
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
                    const Word* words, std::span<BufferRef> results) = 0;
};

struct Arguments {
  // A donated input is left null, and one that had to move to the device is left there.
  std::span<BufferRef> inputs;
  std::span<const Word> words;
  Monitor monitor;  // optional
  Journal* journal = nullptr;
  int device = 0;
  // Optional. Tells the caller at once that an input has been replaced by another buffer with the
  // same contents, so that it can let the old one go.
  std::function<void(int input)> replaced;

  void call(const HostOp& op, int origin, std::span<std::byte* const> storages, int64_t first_word,
            std::span<BufferRef> results) const {
    const Word* own = words.data() + first_word;
    journal != nullptr ? journal->call(op, origin, storages, own, results)
                       : op.call(storages, own, results);
  }
};

class Executable {
 public:
  virtual ~Executable() = default;

  // If a check or a host call fails, it throws and leaves every input its value.
  virtual std::vector<BufferRef> run(const Arguments& arguments) const = 0;
  virtual MemoryUse memory() const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // The graph has its failures hoisted. The program may overwrite input i if `donatable[i]`, and
  // has an output for each such i, in order. It takes any words, but may be quicker with the like
  // of `sample`.
  virtual std::shared_ptr<const Executable> compile(ir::Graph graph,
                                                    const std::vector<bool>& donatable,
                                                    std::span<const Word> sample) = 0;
  virtual void clear_caches() = 0;
  // Whether its programs run in the host's memory, where a host call moves no data.
  virtual bool is_on_host() const { return false; }
};

}  // namespace tarry::runtime
