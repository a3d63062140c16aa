#include "trace/tracer.h"

#include <algorithm>
#include <cstring>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/capture.h"
#include "trace/collective.h"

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
    if (runtime::Queue::is_calling()) throw std::runtime_error(kReentered);
    if (!tracer.mutex_.try_lock()) {
      if (tracer.owner_ == std::this_thread::get_id()) throw std::runtime_error(kReentered);
      tracer.frontend_.while_others_run([&] { tracer.mutex_.lock(); });
    }
    tracer.owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  ~Lock() {
    tracer_.owner_.store({}, std::memory_order_relaxed);
    tracer_.mutex_.unlock();
  }

 private:
  static constexpr const char* kReentered =
      "The xla device was used while it was compiling or running a program, by a custom op, a "
      "finalizer or a signal handler.";

  Tracer& tracer_;
};

namespace {

// The outermost first.
thread_local std::vector<std::shared_ptr<Region>> open_regions;

// A placeholder has not failed yet.
bool has_failed(const Lane& lane, const Cell& cell) {
  return cell.datum && lane.is_done(cell.datum->ticket) && cell.datum->failure;
}

// The error that it came from goes first, if nobody has had it.
void require_value(Lane& lane, const Cell& cell) {
  if (!has_failed(lane, cell)) return;
  lane.raise_any_failure();
  throw std::runtime_error("This tensor has no value: " + *cell.datum->failure);
}

BufferRef zeros(int64_t bytes) {
  BufferRef buffer = runtime::allocate(bytes);
  std::memset(buffer->data(), 0, bytes);
  return buffer;
}

int device_of(const Call& call) { return call.cells.empty() ? 0 : call.cells[0]->device; }

}  // namespace

// A plugin's threads are running from the start, and a forked child would not have them.
Tracer::Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler)
    : frontend_(frontend),
      asynchronous_(backends.asynchronous),
      used_(&backends.device != &backends.host),
      runner_(frontend, backends, profiler) {
  for (int device = 0; device < backends.device_count; ++device)
    lanes_.emplace_back(frontend, device);
}

void Tracer::record(const Call& call) {
  if (const Capture* capture = Capture::current()) return capture->tape->append(call);
  const Lock lock(*this);
  used_ = true;
  Lane& lane = lanes_[device_of(call)];
  const std::vector<std::shared_ptr<Region>>& regions = open_regions;
  if (regions.empty() &&
      (lane.tape().entries().size() >= kMostEntries || Cell::orphaned_bytes > kMostOrphanedBytes)) {
    flush_lanes({Cause::Bound});
  }
  const std::vector<Operand>& operands = call.signature->operands;
  bool revives = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Cell& cell = *call.cells[i];
    if (!has_failed(lane, cell) || lane.tape().is_pending(cell)) continue;
    if (!operands[i].overwrites(cell.bytes)) require_value(lane, cell);
    revives = true;
  }
  if (revives) lane.raise_any_failure();
  for (const auto& region : regions) region->admit(call, frontend_);
  for (const auto& region : regions) region->advance(call, frontend_);
  for (Cell* cell : call.cells) {
    if (revives && has_failed(lane, *cell)) cell->datum.reset();
  }
  lane.tape().append(call);
  if (runner_.observer && !call.signature->fragment && !is_collective(*call.signature))
    runner_.observer->met_unlowered(call.signature->name(), call.site);
  if (eager && regions.empty()) flush_lane(lane, {Cause::Eager});
}

void Tracer::note_unlowered(const std::string& op) {
  const Lock lock(*this);
  if (runner_.observer) runner_.observer->met_unlowered(op, frontend_.current_site());
}

Trigger Tracer::trigger(Cause cause, std::string_view op) {
  return {cause, std::string(op), open_regions.empty() ? "" : open_regions[0]->name};
}

void Tracer::flush(Cause cause) {
  const Lock lock(*this);
  refuse_in_full_graph("a sync");
  flush_lanes(trigger(cause));
}

void Tracer::wait() {
  for (Lane& lane : lanes_) {
    if (!disowned_ && !runtime::Queue::is_calling()) lane.wait(lane.last());
    const Lock lock(*this);
    lane.raise_any_failure();
  }
}

void Tracer::flush_lanes(const Trigger& trigger) {
  for (Lane& lane : lanes_) flush_lane(lane, trigger);
}

void Tracer::flush_lane(Lane& lane, Trigger trigger) {
  lane.raise_any_failure();
  if (lane.tape().entries().empty()) return;
  RunReport report{lane.tape(), lane.tape().live_results(), std::move(trigger)};
  const auto take = [&] { return lane.take(report.wanted); };
  const bool is_useful =
      lane.tape().has_effects() ||
      std::find(report.wanted.begin(), report.wanted.end(), true) != report.wanted.end();
  is_useful ? launch(lane, report, take) : void(take());
}

void Tracer::launch(Lane& lane, RunReport& report,
                    const std::function<std::shared_ptr<Job>()>& make_job) {
  runner_.prepare(report);
  const bool timed = runner_.is_timed();
  const bool queued = asynchronous_ && !timed && report.trigger.cause != Cause::Eager;
  queued ? lane.wait_for_room() : lane.wait(lane.last());
  lane.raise_any_failure();
  const std::shared_ptr<Job> job = make_job();
  job->variant = report.variant;
  report.compiled = report.variant != nullptr;
  if (queued) lane.enqueue(job);
  runner_.finish(report, queued ? nullptr : runner_.execute(*job, report, timed));
}

void Tracer::replay(const std::shared_ptr<Job>& job, std::span<Cell* const> cells,
                    RunReport& report) {
  const Lock lock(*this);
  used_ = true;
  Lane& lane = lanes_[job->device];
  bool depends = lane.tape().has_effects();
  for (size_t s = 0; s < cells.size(); ++s) {
    const Cell* cell = cells[s];
    depends |=
        cell != nullptr && (lane.tape().is_pending(*cell) || (job->wanted[s] && cell->slot >= 0));
  }
  if (depends) {
    ++runtime::counter("DynamoSyncInputExecuteTime");
    flush_lane(lane, {Cause::CompiledInputs});
  }
  for (const Cell* cell : cells) {
    if (cell != nullptr) require_value(lane, *cell);
  }
  launch(lane, report, [&] {
    for (size_t s = 0; s < cells.size(); ++s) {
      Cell* cell = cells[s];
      if (cell == nullptr) continue;
      if (!cell->datum) {
        lane.tape().detach(*cell);
        const bool is_input = job->tape->slots()[s].is_input;
        cell->datum = std::make_shared<Datum>(is_input ? zeros(cell->bytes) : nullptr);
      }
      job->data[s] = cell->datum;
    }
    return job;
  });
}

void Tracer::replay_on_host(Job& job, RunReport& report) {
  bool timed = false;
  {
    const Lock lock(*this);
    runner_.prepare(report);
    timed = runner_.is_timed();
  }
  job.variant = report.variant;
  const std::exception_ptr error = runner_.execute(job, report, timed);
  const Lock lock(*this);
  runner_.finish(report, error);
}

BufferRef Tracer::value(Cell& cell, std::string_view op, bool to_write) {
  if (Capture::current() != nullptr) throw CaptureRefused(concat(op, " needs values"));
  Lane& lane = lanes_[cell.device];
  // It waits without the lock, so that other threads can record and dump meanwhile.
  for (Lane::Ticket ticket = 0;; lane.wait(ticket)) {
    const Lock lock(*this);
    refuse_in_full_graph(op);
    lane.raise_any_failure();
    if (lane.tape().is_pending(cell) || lane.tape().has_effects() || (to_write && cell.slot >= 0))
      flush_lane(lane, trigger(Cause::Read, op));
    ticket = to_write ? lane.last() : lane.ticket_for(cell.datum.get());
    if (!lane.is_done(ticket)) continue;
    lane.raise_any_failure();
    require_value(lane, cell);
    if (!cell.datum) {
      lane.tape().detach(cell);
      cell.datum = std::make_shared<Datum>(zeros(cell.bytes));
    }
    if (to_write) runtime::make_exclusive(cell.datum->buffer);
    const std::scoped_lock moving(Datum::moving);
    return cell.datum->buffer;
  }
}

void Tracer::assign(Cell& cell, BufferRef buffer) {
  auto datum = std::make_shared<Datum>(std::move(buffer));
  if (Capture::current() != nullptr) {
    if (cell.slot >= 0) throw CaptureRefused("a copy from the host replaces a captured tensor");
    cell.datum = std::move(datum);
    return;
  }
  const Lock lock(*this);
  used_ = true;
  lanes_[cell.device].tape().detach(cell);
  cell.datum = std::move(datum);
}

bool Tracer::has_value(const Cell& cell) {
  if (const Capture* capture = Capture::current())
    return cell.datum || capture->tape->is_pending(cell);
  const Lock lock(*this);
  return cell.datum || lanes_[cell.device].tape().is_pending(cell);
}

bool Tracer::is_lost(const Cell& cell) {
  if (Capture::current() != nullptr) return false;
  const Lock lock(*this);
  return has_failed(lanes_[cell.device], cell);
}

void Tracer::enter(const std::shared_ptr<Region>& region) {
  const Lock lock(*this);
  if (open_regions.empty() && region->flushes)
    flush_lanes({Cause::RegionEntry, {}, region->name + "_clear_pending"});
  open_regions.push_back(region);
}

void Tracer::leave(Region& region, bool succeeded) {
  std::erase_if(open_regions, [&](const auto& open) { return open.get() == &region; });
  const Lock lock(*this);
  // As in eager, what ran before an exception has taken effect.
  if (open_regions.empty() && region.flushes) flush_lanes({Cause::RegionExit, {}, region.name});
  if (!succeeded) return;
  region.admit_end(frontend_);
  region.commit();
}

bool Tracer::in_region() { return !open_regions.empty(); }

const Region* Tracer::full_graph_region() {
  const auto strict =
      std::ranges::find_if(open_regions, [](const auto& region) { return region->full_graph; });
  return strict == open_regions.end() ? nullptr : strict->get();
}

void Tracer::refuse_in_full_graph(std::string_view op) {
  const Region* region = full_graph_region();
  if (region == nullptr) return;
  frontend_.raise(
      Refusal::GraphBreak,
      concat("Unexpected execution happens inside the compiled function, exiting: ", op, " at ",
             frontend_.describe(frontend_.current_site()), " needs values, but ", region->name,
             " was compiled with full_graph=True"));
}

void Tracer::with_lock(const std::function<void(const Tape&, Runner&)>& work, int device) {
  const Lock lock(*this);
  work(lanes_.at(device).tape(), runner_);
}

}  // namespace tarry::trace
