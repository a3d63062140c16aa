#include "trace/tracer.h"

#include <algorithm>
#include <cstring>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/tape/capture.h"
#include "trace/tape/collective.h"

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
bool has_failed(const Stream& stream, const LazyStorage& storage) {
  return storage.future && stream.is_done(storage.future->ticket) && storage.future->failure;
}

// The error that it came from goes first, if nobody has had it.
void require_value(Stream& stream, const LazyStorage& storage) {
  if (!has_failed(stream, storage)) return;
  stream.raise_any_failure();
  throw std::runtime_error("This tensor has no value: " + *storage.future->failure);
}

BufferRef zeros(int64_t bytes) {
  BufferRef buffer = runtime::allocate(bytes);
  std::memset(buffer->data(), 0, bytes);
  return buffer;
}

int device_of(const Call& call) { return call.storages.empty() ? 0 : call.storages[0]->device; }

}  // namespace

// A plugin's threads are running from the start, and a forked child would not have them.
Tracer::Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler)
    : frontend_(frontend),
      asynchronous_(backends.asynchronous),
      used_(&backends.device != &backends.host),
      runner_(frontend, backends, profiler) {
  for (int device = 0; device < backends.device_count; ++device)
    streams_.emplace_back(frontend, device);
}

void Tracer::record(const Call& call) {
  if (const Capture* capture = Capture::current()) return capture->tape->append(call);
  const Lock lock(*this);
  used_ = true;
  Stream& stream = streams_[device_of(call)];
  const std::vector<std::shared_ptr<Region>>& regions = open_regions;
  if (regions.empty() && (stream.tape().entries().size() >= kMaxEntries ||
                          LazyStorage::orphaned_bytes > kMaxOrphanedBytes)) {
    flush_streams({Cause::Bound});
  }
  const std::vector<Operand>& operands = call.signature->operands;
  bool revives = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    const LazyStorage& storage = *call.storages[i];
    if (!has_failed(stream, storage) || stream.tape().is_pending(storage)) continue;
    if (!operands[i].overwrites(storage.bytes)) require_value(stream, storage);
    revives = true;
  }
  if (revives) stream.raise_any_failure();
  for (const auto& region : regions) region->admit(call, frontend_);
  for (const auto& region : regions) region->advance(call, frontend_);
  for (LazyStorage* storage : call.storages) {
    if (revives && has_failed(stream, *storage)) storage->future.reset();
  }
  stream.tape().append(call);
  if (runner_.observer && !call.signature->fragment && !is_collective(*call.signature))
    runner_.observer->met_unlowered(call.signature->name(), call.site);
  if (eager && regions.empty()) flush_stream(stream, {Cause::Eager});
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
  flush_streams(trigger(cause));
}

void Tracer::wait() {
  for (Stream& stream : streams_) {
    if (!disowned_ && !runtime::Queue::is_calling()) stream.wait(stream.last());
    const Lock lock(*this);
    stream.raise_any_failure();
  }
}

void Tracer::flush_streams(const Trigger& trigger) {
  for (Stream& stream : streams_) flush_stream(stream, trigger);
}

void Tracer::flush_stream(Stream& stream, Trigger trigger) {
  stream.raise_any_failure();
  if (stream.tape().entries().empty()) return;
  RunReport report{stream.tape(), stream.tape().live_results(), std::move(trigger)};
  const auto take = [&] { return stream.take(report.wanted); };
  const bool is_useful =
      stream.tape().has_effects() ||
      std::find(report.wanted.begin(), report.wanted.end(), true) != report.wanted.end();
  is_useful ? launch(stream, report, take) : void(take());
}

void Tracer::launch(Stream& stream, RunReport& report,
                    const std::function<std::shared_ptr<Job>()>& make_job) {
  runner_.prepare(report);
  const bool timed = runner_.is_timed();
  const bool queued = asynchronous_ && !timed && report.trigger.cause != Cause::Eager;
  queued ? stream.wait_for_room() : stream.wait(stream.last());
  stream.raise_any_failure();
  const std::shared_ptr<Job> job = make_job();
  job->variant = report.variant;
  report.compiled = report.variant != nullptr;
  if (queued) stream.enqueue(job);
  runner_.finish(report, queued ? nullptr : runner_.execute(*job, report, timed));
}

void Tracer::replay(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
                    RunReport& report) {
  const Lock lock(*this);
  used_ = true;
  Stream& stream = streams_[job->device];
  bool depends = stream.tape().has_effects();
  for (size_t s = 0; s < storages.size(); ++s) {
    const LazyStorage* storage = storages[s];
    depends |= storage != nullptr &&
               (stream.tape().is_pending(*storage) || (job->wanted[s] && storage->slot >= 0));
  }
  if (depends) {
    ++runtime::counter("DynamoSyncInputExecuteTime");
    flush_stream(stream, {Cause::CompiledInputs});
  }
  for (const LazyStorage* storage : storages) {
    if (storage != nullptr) require_value(stream, *storage);
  }
  launch(stream, report, [&] {
    for (size_t s = 0; s < storages.size(); ++s) {
      LazyStorage* storage = storages[s];
      if (storage == nullptr) continue;
      if (!storage->future) {
        stream.tape().detach(*storage);
        const bool is_input = job->tape->slots()[s].is_input;
        storage->future =
            std::make_shared<FutureBuffer>(is_input ? zeros(storage->bytes) : nullptr);
      }
      job->data[s] = storage->future;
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

BufferRef Tracer::value(LazyStorage& storage, std::string_view op, bool to_write) {
  if (Capture::current() != nullptr) throw CaptureRefused(concat(op, " needs values"));
  Stream& stream = streams_[storage.device];
  // It waits without the lock, so that other threads can record and dump meanwhile.
  for (Stream::Ticket ticket = 0;; stream.wait(ticket)) {
    const Lock lock(*this);
    refuse_in_full_graph(op);
    stream.raise_any_failure();
    if (stream.tape().is_pending(storage) || stream.tape().has_effects() ||
        (to_write && storage.slot >= 0))
      flush_stream(stream, trigger(Cause::Read, op));
    ticket = to_write ? stream.last() : stream.ticket_for(storage.future.get());
    if (!stream.is_done(ticket)) continue;
    stream.raise_any_failure();
    require_value(stream, storage);
    if (!storage.future) {
      stream.tape().detach(storage);
      storage.future = std::make_shared<FutureBuffer>(zeros(storage.bytes));
    }
    if (to_write) runtime::make_exclusive(storage.future->buffer);
    const std::scoped_lock moving(FutureBuffer::moving);
    return storage.future->buffer;
  }
}

void Tracer::assign(LazyStorage& storage, BufferRef buffer) {
  auto future = std::make_shared<FutureBuffer>(std::move(buffer));
  if (Capture::current() != nullptr) {
    if (storage.slot >= 0) throw CaptureRefused("a copy from the host replaces a captured tensor");
    storage.future = std::move(future);
    return;
  }
  const Lock lock(*this);
  used_ = true;
  streams_[storage.device].tape().detach(storage);
  storage.future = std::move(future);
}

bool Tracer::has_value(const LazyStorage& storage) {
  if (const Capture* capture = Capture::current())
    return storage.future || capture->tape->is_pending(storage);
  const Lock lock(*this);
  return storage.future || streams_[storage.device].tape().is_pending(storage);
}

bool Tracer::is_lost(const LazyStorage& storage) {
  if (Capture::current() != nullptr) return false;
  const Lock lock(*this);
  return has_failed(streams_[storage.device], storage);
}

void Tracer::enter(const std::shared_ptr<Region>& region) {
  const Lock lock(*this);
  if (open_regions.empty() && region->flushes)
    flush_streams({Cause::RegionEntry, {}, region->name + "_clear_pending"});
  open_regions.push_back(region);
}

void Tracer::leave(Region& region, bool succeeded) {
  std::erase_if(open_regions, [&](const auto& open) { return open.get() == &region; });
  const Lock lock(*this);
  // As in eager, what ran before an exception has taken effect.
  if (open_regions.empty() && region.flushes) flush_streams({Cause::RegionExit, {}, region.name});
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
  work(streams_.at(device).tape(), runner_);
}

}  // namespace tarry::trace
