#include "trace/runner.h"

#include <algorithm>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/interpreter.h"
#include "trace/tape/lower.h"

namespace tarry::trace {
namespace {

void sample_size(const RunReport& report) {
  static runtime::Counter& runs = runtime::counter("ExecuteComputation");
  static runtime::Metric& ops = runtime::metric("TensorsGraphSize");
  ++runs;
  ops.add(static_cast<double>(report.tape.entries().size()));
}

void sample_aliases(const RunReport& report) {
  int replaced = 0;
  for (size_t s = 0; s < report.wanted.size(); ++s)
    replaced += report.wanted[s] && report.tape.slots()[s].is_input ? 1 : 0;
  runtime::metric("InputOutputAliasCount").add(replaced);
}

}  // namespace

void Runner::clear_caches() {
  cache_.clear();
  recompiles_.clear();
  backends_.device.clear_caches();
  backends_.host.clear_caches();
}

// A fault of the compiler is reported, but must not cost the user the step or the device.
void Runner::prepare(RunReport& report) {
  static runtime::Counter& hits = runtime::counter("CachedCompile");
  if (report.trigger.cause == Cause::Eager) return;
  sample_size(report);
  if (jit_mode == JitMode::Never) report.variant = nullptr;
  if (report.variant) {
    ++hits;
    if (observer) report.site = frontend_.current_site();
    return;
  }
  try {
    find_or_compile(report);
  } catch (const InternalError&) {
    report.fault = std::current_exception();
  } catch (const runtime::DeviceError&) {
    report.fault = std::current_exception();
  }
}

void Runner::find_or_compile(RunReport& report) {
  static runtime::Counter& hits = runtime::counter("CachedCompile");
  static runtime::Counter& misses = runtime::counter("UncachedCompile");
  const runtime::Stopwatch stopwatch;
  const JitMode mode = jit_mode;
  runtime::Backend& backend = report.on_host ? backends_.host : backends_.device;
  const bool is_native = &backend == &backends_.host;
  const GraphKey key(report.tape, is_native ? 0 : 1);
  CachedGraph* graph = cache_.find(key);
  VariantRef& variant = report.variant;
  variant = graph != nullptr && mode != JitMode::Never ? graph->covering(report.wanted) : nullptr;
  // A graph that has only run op by op is a hit too, though it gets its machine code now.
  report.missed = graph == nullptr ||
                  (variant == nullptr && !graph->variants.empty() && mode != JitMode::Never);
  report.hash = key.hash;
  if (report.missed || observer) report.site = frontend_.current_site();

  if (variant == nullptr) {
    // Only code that may never come again is spared the compiler, and only where the host is as
    // good.
    const bool repeats = cache_.repeats(key.structure) || graph != nullptr || !is_native ||
                         report.trigger.cause == Cause::CompiledCall;
    if (graph == nullptr) {
      graph = &cache_.insert(key, std::make_shared<Outline>(report.tape, key.hash, report.site));
      report.departure = recompiles_.explain(graph->outline);
    } else if (report.missed) {
      report.departure = explain_new_results(graph->outline, report.tape, report.wanted,
                                             graph->variants.back()->computes);
    }
    if (mode == JitMode::Always || (mode == JitMode::Auto && repeats)) {
      const auto compile = [&] {
        variant = graph->add({report.wanted, backend.compile(lower(report.tape, report.wanted),
                                                             report.wanted, report.tape.words())});
      };
      profiler_.is_active() ? profiler_.scope("tarry::compile", compile) : compile();
    }
    report.compile_nanoseconds = stopwatch.nanoseconds();
  }
  recompiles_.remember(graph->outline);
  ++(report.missed ? misses : hits);
  if (!report.missed) return;
  runtime::metric("CompileTime").add(report.compile_nanoseconds);
  sample_aliases(report);
}

std::exception_ptr Runner::execute(Job& job, RunReport& report, bool timed) const {
  static runtime::Metric& program_time = runtime::metric("ExecuteTime");
  static runtime::Metric& op_time = runtime::metric("EagerOpExecuteTime");
  const runtime::Stopwatch stopwatch;
  std::exception_ptr error;
  try {
    const auto body = [&] {
      perform(job, frontend_, timed ? make_monitor(report) : runtime::Monitor());
    };
    const std::string& name = report.trigger.name;
    timed&& profiler_.is_active()
        ? profiler_.scope(concat("tarry::program", name.empty() ? "" : " ", name), body)
        : body();
  } catch (...) {
    error = std::current_exception();
  }
  report.compiled = job.compiled;
  report.run_nanoseconds = stopwatch.nanoseconds();
  (report.trigger.cause == Cause::Eager ? op_time : program_time).add(report.run_nanoseconds);
  return error;
}

void Runner::finish(RunReport& report, const std::exception_ptr& error) {
  if (observer && report.trigger.cause != Cause::Eager) {
    report.memory = report.variant ? report.variant->executable->memory()
                                   : interpreter_memory(report.tape, report.wanted);
    observer->ran(report);
  }
  if (error || report.fault) std::rethrow_exception(error ? error : report.fault);
  // A compiled function's new shapes are ones that its user has declared.
  if (report.departure && !observer && jit_mode != JitMode::Never &&
      report.trigger.cause != Cause::CompiledCall)
    warn_of_recompiles(*report.departure);
}

runtime::Monitor Runner::make_monitor(RunReport& report) const {
  const bool profiled = profiler_.is_active();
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
