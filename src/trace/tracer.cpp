#include "trace/tracer.h"

#include <algorithm>
#include <cstring>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/interpreter.h"
#include "trace/lower.h"

namespace tarry::trace {

using runtime::BufferRef;

// Nobody waits for this lock while holding the frontend's, so its holder may take that one.
class Tracer::Lock {
 public:
  explicit Lock(Tracer& tracer) : tracer_(tracer) {
    if (tracer.disowned_) {
      throw std::runtime_error(
          "The xla device cannot be used in a forked child of a process that has used it. "
          "Start child processes with the 'spawn' method.");
    }
    if (!tracer.mutex_.try_lock()) {
      if (tracer.owner_ == std::this_thread::get_id()) {
        throw std::runtime_error(
            "The xla device was used by a finalizer or signal handler while it was compiling.");
      }
      tracer.frontend_.while_others_run([&] { tracer.mutex_.lock(); });
    }
    tracer.owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    tracer.used_.store(true, std::memory_order_relaxed);
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  ~Lock() {
    tracer_.owner_.store({}, std::memory_order_relaxed);
    tracer_.mutex_.unlock();
  }

 private:
  Tracer& tracer_;
};

namespace {

void require_value(const Cell& cell) {
  if (cell.failure) throw std::runtime_error("This tensor has no value: " + *cell.failure);
}

// Empties the tape and takes the sample, however a run ends.
class Execution {
 public:
  explicit Execution(Tape& tape) : tape_(tape) {}
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  ~Execution() {
    static runtime::Metric& execute_time = runtime::metric("ExecuteTime");
    execute_time.add(stopwatch_.nanoseconds());
    tape_.clear();
  }

 private:
  Tape& tape_;
  runtime::Stopwatch stopwatch_;
};

}  // namespace

void Tracer::record(const Call& call) {
  const Lock lock(*this);
  if (tape_.entries().size() >= kMostEntries || Cell::orphaned_bytes > kMostOrphanedBytes)
    flush_locked();
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Cell& cell = *call.cells[i];
    if (cell.failure && !operands[i].overwrites(cell.bytes)) require_value(cell);
  }
  for (Cell* cell : call.cells) cell->failure.reset();
  tape_.append(call);
}

void Tracer::flush() {
  const Lock lock(*this);
  flush_locked();
}

BufferRef Tracer::read(Cell& cell, bool to_write) {
  const Lock lock(*this);
  if (tape_.is_pending(cell) || tape_.has_effects() || (to_write && cell.slot >= 0)) flush_locked();
  require_value(cell);
  if (!cell.buffer) {
    tape_.detach(cell);
    cell.buffer = runtime::allocate(cell.bytes);
    std::memset(cell.buffer->data(), 0, cell.bytes);
  }
  if (to_write) runtime::make_exclusive(cell.buffer);
  return cell.buffer;
}

void Tracer::assign(Cell& cell, BufferRef buffer) {
  const Lock lock(*this);
  tape_.detach(cell);
  cell.buffer = std::move(buffer);
  cell.failure.reset();
}

bool Tracer::has_value(const Cell& cell) {
  const Lock lock(*this);
  return cell.buffer || cell.failure || tape_.is_pending(cell);
}

size_t Tracer::cached_graphs() {
  const Lock lock(*this);
  return cache_.size();
}

void Tracer::clear_caches() {
  const Lock lock(*this);
  cache_.clear();
  backend_.clear_caches();
}

void Tracer::flush_locked() {
  const std::vector<bool> wanted = tape_.live_results();
  if (!tape_.has_effects() && std::find(wanted.begin(), wanted.end(), true) == wanted.end()) {
    tape_.clear();
    return;
  }
  // An interrupted compile leaves the tape as it was. A fault of ours is reported, but must not
  // cost the user the step or the device.
  const Variant* variant = nullptr;
  std::exception_ptr fault;
  try {
    variant = find_or_compile(wanted);
  } catch (const InternalError&) {
    fault = std::current_exception();
  }
  const Execution execution(tape_);
  if (variant == nullptr || !try_run(*variant)) run_op_by_op(wanted);
  if (fault) std::rethrow_exception(fault);
}

const Variant* Tracer::find_or_compile(const std::vector<bool>& wanted) {
  static runtime::Counter& hits = runtime::counter("CachedCompile");
  static runtime::Counter& misses = runtime::counter("UncachedCompile");
  const runtime::Stopwatch stopwatch;
  const JitMode mode = jit_mode_;
  const GraphKey key(tape_);
  CachedGraph* graph = cache_.find(key);
  const Variant* variant =
      graph != nullptr && mode != JitMode::Never ? graph->covering(wanted) : nullptr;
  // A graph that has only run op by op is a hit too, though it gets its machine code now.
  const bool hit = variant != nullptr ||
                   (graph != nullptr && (graph->variants.empty() || mode == JitMode::Never));
  if (variant == nullptr) {
    const bool repeats = cache_.repeats(key.structure) || graph != nullptr;
    if (graph == nullptr) graph = &cache_.insert(key, tape_);
    if (mode == JitMode::Always || (mode == JitMode::Auto && repeats)) {
      variant = &graph->add({wanted, backend_.compile(lower(tape_, wanted), wanted)});
    }
  }
  ++(hit ? hits : misses);
  if (!hit) runtime::metric("CompileTime").add(stopwatch.nanoseconds());
  return variant;
}

// Returns false if the program failed and left its inputs as they were.
bool Tracer::try_run(const Variant& variant) {
  const std::vector<Slot>& slots = tape_.slots();
  runtime::Arguments arguments{.words = tape_.words()};
  arguments.inputs.reserve(slots.size());
  for (const Slot& slot : slots) arguments.inputs.push_back(&slot.cell->buffer);
  std::vector<BufferRef> outputs;
  try {
    outputs = variant.executable->run(arguments);
  } catch (const std::exception& error) {
    if (std::ranges::none_of(slots, [](const Slot& s) { return s.is_input && !s.cell->buffer; }))
      return false;
    const auto why = std::make_shared<const std::string>(
        concat("the step that was to compute it failed part of the way through: ", error.what()));
    for (const Slot& slot : slots) {
      if (slot.written && !slot.cell->buffer) slot.cell->failure = why;
    }
    throw;
  }
  auto output = outputs.begin();
  for (size_t s = 0; s < slots.size(); ++s) {
    if (variant.computes[s]) slots[s].cell->buffer = std::move(*output++);
  }
  return true;
}

void Tracer::run_op_by_op(const std::vector<bool>& wanted) {
  const auto name = [&](const Failure& failure) {
    return concat(failure.signature->name(), ", called at ", frontend_.describe(failure.site));
  };
  const auto failure = interpret(tape_, wanted, [&](const Failure& failure) {
    return concat("it was to be computed by or after ", name(failure), ", which failed.");
  });
  if (failure)
    failure->signature->rethrow(failure->error, concat("Raised by ", name(*failure), '.'));
}

}  // namespace tarry::trace
