#include "trace/runner.h"

#include <algorithm>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/interpreter.h"
#include "trace/lower.h"

namespace tarry::trace {
namespace {

// Returns false if the program failed and left its inputs as they were.
bool try_run(const Variant& variant, const Tape& tape, const runtime::Monitor& monitor) {
  const std::vector<Slot>& slots = tape.slots();
  runtime::Arguments arguments{.words = tape.words(), .monitor = monitor};
  arguments.inputs.reserve(slots.size());
  for (const Slot& slot : slots) arguments.inputs.push_back(&slot.cell->buffer);
  std::vector<runtime::BufferRef> outputs;
  try {
    outputs = variant.executable->run(arguments);
  } catch (const std::exception& error) {
    if (std::ranges::none_of(slots, [](const Slot& s) { return s.is_input && !s.cell->buffer; }))
      return false;
    tape.mark_lost(
        concat("the step that was to compute it failed part of the way through: ", error.what()));
    throw;
  }
  auto output = outputs.begin();
  for (size_t s = 0; s < slots.size(); ++s) {
    if (variant.computes[s]) slots[s].cell->buffer = std::move(*output++);
  }
  return true;
}

}  // namespace

void Runner::clear_caches() {
  cache_.clear();
  recompiles_.clear();
  backend_.clear_caches();
}

void Runner::run(Tape& tape, const Trigger& trigger) {
  const std::vector<bool> wanted = tape.live_results();
  if (!tape.has_effects() && std::find(wanted.begin(), wanted.end(), true) == wanted.end())
    return tape.clear();

  // An interrupted compile leaves the tape as it was. A fault of ours is reported, but must not
  // cost the user the step or the device.
  RunReport report{tape, wanted, trigger};
  const bool eager = trigger.cause == Cause::Eager;
  const Variant* variant = nullptr;
  std::exception_ptr error;
  try {
    if (!eager) variant = find_or_compile(report);
  } catch (const InternalError&) {
    error = std::current_exception();
  }

  const runtime::Stopwatch stopwatch;
  try {
    execute(variant, report);
  } catch (...) {
    error = std::current_exception();
  }
  report.run_nanoseconds = stopwatch.nanoseconds();
  runtime::metric(eager ? "EagerOpExecuteTime" : "ExecuteTime").add(report.run_nanoseconds);

  const std::unique_ptr<Tape, decltype([](Tape* done) { done->clear(); })> emptied(&tape);
  if (observer && !eager) {
    report.memory =
        variant != nullptr ? variant->executable->memory() : interpreter_memory(tape, wanted);
    observer->ran(report);
  }
  if (error) std::rethrow_exception(error);
  if (report.departure && !observer && jit_mode != JitMode::Never)
    warn_of_recompiles(*report.departure);
}

const Variant* Runner::find_or_compile(RunReport& report) {
  static runtime::Counter& hits = runtime::counter("CachedCompile");
  static runtime::Counter& misses = runtime::counter("UncachedCompile");
  const runtime::Stopwatch stopwatch;
  const JitMode mode = jit_mode;
  const GraphKey key(report.tape);
  CachedGraph* graph = cache_.find(key);
  const Variant* variant =
      graph != nullptr && mode != JitMode::Never ? graph->covering(report.wanted) : nullptr;
  // A graph that has only run op by op is a hit too, though it gets its machine code now.
  report.missed = graph == nullptr ||
                  (variant == nullptr && !graph->variants.empty() && mode != JitMode::Never);
  report.hash = key.hash;
  if (report.missed || observer) report.site = frontend_.current_site();

  if (variant == nullptr) {
    const bool repeats = cache_.repeats(key.structure) || graph != nullptr;
    if (graph == nullptr) {
      graph = &cache_.insert(key, std::make_shared<Outline>(report.tape, key.hash, report.site));
      report.departure = recompiles_.explain(graph->outline);
    } else if (report.missed) {
      report.departure = explain_new_results(graph->outline, report.tape, report.wanted,
                                             graph->variants.back().computes);
    }
    if (mode == JitMode::Always || (mode == JitMode::Auto && repeats)) {
      const auto compile = [&] {
        variant = &graph->add(
            {report.wanted, backend_.compile(lower(report.tape, report.wanted), report.wanted)});
      };
      profiler_.is_active() ? profiler_.scope("tarry::compile", compile) : compile();
    }
    report.compile_nanoseconds = stopwatch.nanoseconds();
  }
  recompiles_.remember(graph->outline);
  ++(report.missed ? misses : hits);
  if (report.missed) runtime::metric("CompileTime").add(report.compile_nanoseconds);
  return variant;
}

void Runner::execute(const Variant* variant, RunReport& report) {
  const auto body = [&] {
    const runtime::Monitor monitor = make_monitor(report);
    report.compiled = variant != nullptr && try_run(*variant, report.tape, monitor);
    if (!report.compiled) run_op_by_op(report, monitor);
  };
  if (!profiler_.is_active()) return body();
  profiler_.scope(
      concat("tarry::program", report.trigger.name.empty() ? "" : " ", report.trigger.name), body);
}

runtime::Monitor Runner::make_monitor(RunReport& report) const {
  const bool profiled = profiler_.is_active();
  if (!profiled && !observer) return {};
  return [this, profiled, &report](const runtime::StepInfo& step,
                                   const std::function<void()>& body) {
    const runtime::Stopwatch stopwatch;
    profiled ? profiler_.scope("tarry::kernel " + step.name, body) : body();
    StepTime& time = report.steps.emplace_back(StepTime{step.name, {}, stopwatch.nanoseconds()});
    for (int origin : step.origins) {
      const Site site = report.tape.entries()[origin].site;
      if (std::ranges::count(time.sites, site) == 0) time.sites.push_back(site);
    }
  };
}

void Runner::run_op_by_op(const RunReport& report, const runtime::Monitor& monitor) {
  const std::optional<Failure> failure = interpret(report.tape, report.wanted, monitor);
  if (!failure) return;
  const std::string culprit =
      concat(failure->signature->name(), ", called at ", frontend_.describe(failure->site));
  report.tape.mark_lost(concat("it was to be computed by or after ", culprit, ", which failed."));
  failure->signature->rethrow(failure->error, concat("Raised by ", culprit, '.'));
}

void Runner::warn_of_recompiles(const Departure& departure) {
  if (!recompiles_.is_time_to_warn(departure)) return;
  const std::vector<Outline::Op>& ops = departure.got->ops;
  const std::string op =
      departure.op < ops.size() ? ops[departure.op].signature->name() + ": " : "";
  frontend_.warn(
      departure.site,
      concat("Tarry keeps recompiling: ", Recompiles::kTolerated, " times so far because of ",
             frontend_.describe(departure.site), " (", op, departure.what,
             "). Run `python -m tarry explain` on the script to see every graph."));
}

}  // namespace tarry::trace
