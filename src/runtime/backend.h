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

struct Arguments {
  std::vector<BufferRef*> inputs;  // a donated input is left null
  std::span<const Word> words;
  Monitor monitor;  // optional
};

class Executable {
 public:
  virtual ~Executable() = default;

  // If a check or a host call fails, it throws before any input is donated.
  virtual std::vector<BufferRef> run(const Arguments& arguments) const = 0;
  virtual MemoryUse memory() const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // The graph has its failures hoisted. The program may overwrite input i if `donatable[i]`.
  virtual std::shared_ptr<const Executable> compile(ir::Graph graph,
                                                    const std::vector<bool>& donatable) = 0;
  // The code that `compile` would generate, as text. Compiles nothing.
  virtual std::string source(ir::Graph graph, const std::vector<bool>& donatable) = 0;
  virtual void clear_caches() = 0;
};

}  // namespace tarry::runtime
