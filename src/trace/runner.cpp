#include "trace/runner.h"

#include <algorithm>
#include <utility>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "runtime/pool.h"
#include "trace/interpreter.h"
#include "trace/tape/lower.h"

namespace tarry::trace {
namespace {

// Sizes that have come this often repay a plan of the whole tape, which can fuse a little more.
constexpr int kRunsBySegments = 32;

// Planning an op takes about as long as fusing it saves if it moves this much.
constexpr int64_t kBytesToRepayPlanning = 32 << 10;

// Op by op, moving this much takes about as long as compiling the kernels of a model's layer.
constexpr int64_t kBytesToRepayCompiling = int64_t{1} << 29;
constexpr size_t kFewOps = 32;

int64_t bytes_moved(const Tape& tape) {
  int64_t bytes = 0;
  for (const Entry& entry : tape.entries()) {
    for (const Operand& operand : entry.signature->operands) bytes += operand.type.span_bytes();
    for (const TensorType& result : entry.signature->results) bytes += result.span_bytes();
  }
  return bytes;
}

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

void Runner::with_compiler(const std::function<void()>& work) {
  if (compiler_mutex_.is_mine()) return work();
  const std::scoped_lock lock(compiler_mutex_);
  work();
}

void Runner::set_observer(std::shared_ptr<Observer> observer) {
  with_compiler([&] {
    is_observed_ = observer != nullptr;
    observer_wants_times_ = observer && observer->wants_times();
    frontend_.name_callers(observer_wants_times_);
    observer_.swap(observer);
  });
}

size_t Runner::cached_graphs() {
  const std::scoped_lock lock(cache_mutex_);
  return cache_.size();
}

void Runner::clear_caches() {
  with_compiler([&] {
    const std::scoped_lock lock(cache_mutex_);
    cache_.clear();
    recompiles_.clear();
    segmenter_.clear();
    device_backend().clear_caches();
    host_backend_.clear_caches();
  });
}

runtime::Backend& Runner::backend_for(const RunReport& report) const {
  return report.on_host ? host_backend_ : device_backend();
}

void Runner::prepare(RunReport& report) {
  static runtime::Counter& hits = runtime::counter("CachedCompile");
  static runtime::Counter& misses = runtime::counter("UncachedCompile");
  report.timed = profiler_.is_active() || observer_wants_times_;
  // A finalizer that runs as the cache drops a graph may flush, and finds the cache locked.
  if (report.trigger.cause == Cause::Eager || cache_mutex_.is_mine()) return;
  sample_size(report);
  const bool is_accelerated = &backend_for(report) != &host_backend_;
  // An accelerator's program also depends on where its inputs are.
  if (jit_mode == JitMode::Never || is_accelerated) report.variant = nullptr;
  if (is_observed_) report.site = frontend_.current_site();
  if (report.variant) {
    ++hits;
    return;
  }
  const runtime::Stopwatch stopwatch;
  const GraphKey key(report.tape, is_accelerated ? &report.sample.placement : nullptr);
  const Planning planning = look_up(report, key);
  ++(report.missed ? misses : hits);
  if (report.variant) return;
  if (planning != Planning::None) compile(report, key, planning);
  report.compile_nanoseconds = stopwatch.nanoseconds();
  if (!report.missed) return;
  runtime::metric("CompileTime").add(report.compile_nanoseconds);
  sample_aliases(report);
}

// Much work repays compiling even if it comes once, provided that it needs few kernels: because its
// layers repeat, as a long prompt's do, or because its ops are few.
Runner::Planning Runner::planning_at_first_sight(const Tape& tape) {
  const int64_t bytes = bytes_moved(tape);
  if (bytes < kBytesToRepayCompiling) return Planning::None;
  return tape.entries().size() <= kFewOps ? Planning::Whole : Planning::OnlyBySegments;
}

// Gives the report a cached program, or else says how to compile one.
Runner::Planning Runner::look_up(RunReport& report, const GraphKey& key) {
  const JitMode mode = jit_mode;
  const std::scoped_lock lock(cache_mutex_);
  CachedGraph* graph = cache_.find(key);
  if (graph != nullptr && mode != JitMode::Never)
    report.variant = graph->covering(report.wanted, report.sample.runtime_scalars);
  report.hash = key.hash;
  if (report.variant) {
    recompiles_.remember(graph->outline);
    if (!report.variant->is_segmented || ++graph->segmented_runs < kRunsBySegments)
      return Planning::None;
    std::erase(graph->variants, std::exchange(report.variant, nullptr));
    return Planning::Whole;
  }
  // A graph that has only run op by op counts as a hit, though it gets its machine code now.
  report.missed = graph == nullptr || (!graph->variants.empty() && mode != JitMode::Never);
  if (report.missed) report.site = frontend_.current_site();
  // Code that may never come again runs op by op. That is no option on an accelerator, whose
  // tensors would have to travel to the host.
  const bool has_known_ops = cache_.repeats(key.structure);
  const bool must_compile = &backend_for(report) != &host_backend_ ||
                            report.trigger.cause == Cause::CompiledCall ||
                            report.trigger.will_repeat;
  const bool pays_off = has_known_ops || graph != nullptr || must_compile;
  const bool has_new_sizes = has_known_ops && graph == nullptr && !must_compile;
  if (graph == nullptr) {
    graph = &cache_.insert(key, std::make_shared<Outline>(report.tape, key.hash, report.site,
                                                          report.sample.placement));
    report.departure = recompiles_.explain(graph->outline);
  } else if (report.missed) {
    const int scalar = graph->note_variations(report.sample.runtime_scalars);
    report.departure = scalar >= 0 ? explain_new_scalar(graph->outline, report.tape, scalar)
                                   : explain_new_results(graph->outline, report.tape, report.wanted,
                                                         graph->variants.back()->computes);
  }
  report.sample.has_varied = graph->has_varied;
  recompiles_.remember(graph->outline);
  if (mode == JitMode::Never) return Planning::None;
  if (mode == JitMode::Auto && !pays_off) return planning_at_first_sight(report.tape);
  if (!has_new_sizes) return Planning::Whole;
  const bool repays_planning =
      bytes_moved(report.tape) >= kBytesToRepayPlanning * std::ssize(report.tape.entries());
  return mode == JitMode::Always || repays_planning ? Planning::BySegments
                                                    : Planning::OnlyBySegments;
}

// If it cannot, the job runs op by op: a fault of the compiler must not cost the user the step.
void Runner::compile(RunReport& report, const GraphKey& key, Planning planning) {
  // A signal handler has interrupted this thread's observer.
  if (compiler_mutex_.is_mine()) return;
  const std::scoped_lock compiling(compiler_mutex_);
  {
    // Another thread may have compiled it while this one waited.
    const std::scoped_lock lock(cache_mutex_);
    if (const CachedGraph* graph = cache_.find(key))
      report.variant = graph->covering(report.wanted, report.sample.runtime_scalars);
    if (report.variant) return;
  }
  const double codegen_before = runtime::CodegenTimer::total;
  const auto work = [&] {
    runtime::Backend& backend = backend_for(report);
    ExecutableRef program = planning == Planning::Whole
                                ? nullptr
                                : segmenter_.compile(report.tape, report.wanted, backend);
    const bool is_segmented = program != nullptr;
    std::vector<Assumption> assumptions;
    if (!is_segmented) {
      if (planning == Planning::OnlyBySegments) return;
      program = backend.compile(
          lower(report.tape, report.wanted, backend, true, report.sample, &assumptions),
          report.wanted, report.tape.runtime_scalars());
    }
    report.variant = std::make_shared<Variant>(
        Variant{report.wanted, program, is_segmented, std::move(assumptions)});
    report.codegen_nanoseconds = runtime::CodegenTimer::total - codegen_before;
  };
  try {
    profiler_.is_active() ? profiler_.scope("tarry::compile", work) : work();
  } catch (const std::bad_alloc&) {
    return;
  } catch (const runtime::OutOfMemory&) {
    return;
  } catch (...) {
    report.fault = std::current_exception();
    return;
  }
  if (!report.variant) return;
  const std::scoped_lock lock(cache_mutex_);
  if (CachedGraph* graph = cache_.find(key)) graph->add(report.variant);
}

void Runner::execute(Job& job, RunReport* report) const {
  static runtime::Metric& program_time = runtime::metric("ExecuteTime");
  static runtime::Metric& op_time = runtime::metric("EagerOpExecuteTime");
  const runtime::Stopwatch stopwatch;
  if (report == nullptr || !report->timed) {
    perform(job, frontend_);
  } else if (!profiler_.is_active()) {
    perform(job, frontend_, make_monitor(*report));
  } else {
    const std::string& name = report->trigger.name;
    profiler_.scope(concat("tarry::program", name.empty() ? "" : " ", name),
                    [&] { perform(job, frontend_, make_monitor(*report)); });
  }
  const double nanoseconds = stopwatch.nanoseconds();
  const bool is_one_op = report != nullptr && report->trigger.cause == Cause::Eager;
  (is_one_op ? op_time : program_time).add(nanoseconds);
  if (report == nullptr) return;
  report->compiled = job.ran_compiled;
  report->run_nanoseconds = nanoseconds;
}

// An observer hears of one thing at a time, so not of what a signal handler does in the middle.
void Runner::finish(RunReport& report, bool has_failed) {
  if (is_observed_ && report.trigger.cause != Cause::Eager && !compiler_mutex_.is_mine()) {
    report.memory = report.variant ? report.variant->executable->memory()
                                   : interpreter_memory(report.tape, report.wanted);
    const std::scoped_lock lock(compiler_mutex_);
    if (const std::shared_ptr<Observer> observer = observer_) observer->ran(report);
  }
  if (has_failed) return;
  if (report.fault) std::rethrow_exception(report.fault);
  // torch.compile recompiles for new shapes by design, and has warnings of its own.
  if (report.departure && !is_observed_ && jit_mode != JitMode::Never &&
      report.trigger.cause != Cause::CompiledCall)
    warn_of_recompiles(report);
}

void Runner::note_unlowered(const std::string& op, Site site) {
  if (compiler_mutex_.is_mine()) return;
  const std::scoped_lock lock(compiler_mutex_);
  if (const std::shared_ptr<Observer> observer = observer_) observer->met_unlowered(op, site);
}

runtime::Monitor Runner::make_monitor(RunReport& report) const {
  const bool profiled = profiler_.is_active();
  return [this, profiled, &report](const runtime::StepInfo& step,
                                   const std::function<void()>& body) {
    const runtime::Stopwatch stopwatch;
    profiled ? profiler_.scope("tarry::kernel " + step.name, body) : body();
    StepTime& time = report.steps.emplace_back(StepTime{step.name, {}, stopwatch.nanoseconds()});
    if (!step.origins.empty()) time.first_entry = step.origins[0];
    for (int origin : step.origins) {
      const Site site = report.tape.entries()[origin].site;
      if (std::ranges::count(time.sites, site) == 0) time.sites.push_back(site);
    }
  };
}

void Runner::warn_of_recompiles(const RunReport& report) {
  const Departure& departure = report.departure.value();
  // The engine's kernels serve all sizes, so compiling them is part of warming up.
  const double cost =
      report.compile_nanoseconds - (has_accelerator() ? 0 : report.codegen_nanoseconds);
  std::unique_lock lock(cache_mutex_);
  const std::optional<int> count = recompiles_.count_to_warn_of(departure, cost);
  lock.unlock();
  if (!count) return;
  const std::vector<Outline::Op>& ops = departure.got->ops;
  const std::string op =
      departure.op < ops.size() ? ops[departure.op].signature->name() + ": " : "";
  frontend_.warn(departure.site,
                 concat("Tarry keeps recompiling: ", *count, " times so far because of ",
                        frontend_.describe(departure.site), " (", op, departure.what,
                        "). Run `python -m tarry explain` on the script to see every graph."));
}

}  // namespace tarry::trace
