#include "trace/tracer.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/tape/capture.h"
#include "trace/tape/collective.h"

namespace tarry::trace {
namespace {

using runtime::BufferRef;

bool is_computed(const LazyStorage& storage) {
  return storage.writer == nullptr || storage.writer->is_done(storage.ticket);
}

// Null unless the storage is known to be lost.
FailureRef failure_of(const LazyStorage& storage) {
  return storage.future && is_computed(storage) ? storage.future->failure : nullptr;
}

FailureRef first_lost_operand(const Call& call) {
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    FailureRef failure = failure_of(*call.storages[i]);
    if (failure && !operands[i].overwrites(call.storages[i]->bytes)) return failure;
  }
  return nullptr;
}

FutureRef zeros(int64_t bytes) {
  BufferRef buffer = runtime::allocate(bytes);
  std::memset(buffer->data(), 0, bytes);
  return std::make_shared<FutureBuffer>(std::move(buffer));
}

void set_value(LazyStorage& storage, FutureRef future) {
  storage.future = std::move(future);
  storage.writer = nullptr;
  storage.ticket = 0;
}

Trigger trigger_here(Cause cause, std::string_view op = {}) {
  return {cause, std::string(op), open_regions().empty() ? "" : open_regions()[0]->name};
}

bool is_full(const Stream& stream) {
  return stream.tape().entries().size() >= Tracer::kMaxEntries ||
         stream.retained_bytes() > Tracer::kMaxRetainedBytes;
}

void print_if_unseen(const std::shared_ptr<const Job>& failed) {
  if (!failed || failed->failure->was_raised) return;
  std::fprintf(stderr, "Tarry: a thread left a tensor that has no value: %s\n",
               failed->failure->why.c_str());
}

}  // namespace

// A plugin counts as used from the start, because it has threads that a forked child would lack.
Tracer::Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler)
    : frontend_(frontend),
      device_count_(backends.device_count),
      used_(&backends.device != &backends.host),
      runner_(frontend, backends, profiler),
      queues_(backends.asynchronous ? backends.device_count : 0) {}

void Tracer::check_usable() const {
  if (disowned_) {
    throw std::runtime_error(
        "The xla device cannot be used in a forked child of a process that has used it. "
        "Start child processes with the 'spawn' method.");
  }
  if (Stream::is_running_here())
    throw std::runtime_error("A custom op used the xla device while it was running a program.");
}

std::deque<Stream>& Tracer::own_streams() {
  struct Own {
    uint64_t tracer = 0;
    ThreadStreams* thread = nullptr;
    std::shared_ptr<const void> life;  // ends with the thread
  };
  thread_local Own own;
  check_usable();
  if (own.tracer == id_) return own.thread->streams;

  retire_ended_threads();
  const std::scoped_lock lock(mutex_);
  // A signal handler may have come this way meanwhile.
  if (own.tracer == id_) return own.thread->streams;
  const auto free = std::ranges::find_if(threads_, &ThreadStreams::is_free);
  ThreadStreams& thread = free != threads_.end() ? *free : threads_.emplace_back();
  for (int device = static_cast<int>(thread.streams.size()); device < device_count_; ++device)
    thread.streams.emplace_back(frontend_, runner_, queues_.empty() ? nullptr : &queues_[device],
                                device);
  own = {id_, &thread, std::make_shared<char>()};
  thread.owner = own.life;
  thread.is_free = false;
  return thread.streams;
}

std::vector<Stream*> Tracer::all_streams() {
  const std::scoped_lock lock(mutex_);
  std::vector<Stream*> all;
  for (ThreadStreams& thread : threads_) {
    for (Stream& stream : thread.streams) all.push_back(&stream);
  }
  return all;
}

// Runs what each thread that has ended left pending, so that its effects happen and its memory
// goes.
void Tracer::retire_ended_threads() {
  const auto has_ended = [](const ThreadStreams& t) { return !t.is_free && t.owner.expired(); };
  for (;;) {
    std::unique_lock lock(mutex_);
    const auto found = std::ranges::find_if(threads_, has_ended);
    if (found == threads_.end()) return;
    ThreadStreams& thread = *found;
    // Owning it keeps other threads away. If this one is interrupted, it counts as ended again.
    const auto life = std::make_shared<char>();
    thread.owner = life;
    lock.unlock();
    for (Stream& stream : thread.streams) print_if_unseen(recover(stream));
    lock.lock();
    thread.is_free = true;
  }
}

// Gives the job that computes the storage's value, ending a tape for it if need be.
Milestone Tracer::flush_writer(const LazyStorage& storage, const Stream& user,
                               const Trigger& trigger) {
  if (storage.is_pending())
    storage.writer->end_tape(storage.writer == &user ? trigger : Trigger{Cause::OtherThread});
  return {storage.writer, storage.ticket};
}

void Tracer::detach_from_others(LazyStorage& storage, const Stream* except) {
  for (ThreadStreams& thread : threads_) {
    Stream& stream = thread.streams[storage.device];
    if (&stream != except) stream.detach(storage);
  }
}

// Orders the `user` stream's next use of a storage after other threads' earlier uses.
void Tracer::prepare_use(LazyStorage& storage, Stream& user, bool writes,
                         std::vector<Milestone>& to_start) {
  if (storage.writer == &user && storage.is_pending()) return;
  if (storage.writer != &user && !is_computed(storage))
    user.depend_on(to_start.emplace_back(flush_writer(storage, user, {})));
  if (writes) detach_from_others(storage, &user);
}

void Tracer::record(const Call& call) {
  if (const Capture* capture = Capture::current()) return capture->tape->append(call);
  Stream& stream = own_streams()[call.storages.empty() ? 0 : call.storages[0]->device];
  const std::vector<std::shared_ptr<Region>>& regions = open_regions();
  std::unique_lock lock(mutex_);
  if (regions.empty() && is_full(stream)) {
    lock.unlock();
    flush(Cause::Bound);
    lock.lock();
  }
  if (const FailureRef failure = first_lost_operand(call)) {
    lock.unlock();
    raise_any_failure(stream);
    raise_for_lost(*failure, frontend_);
  }
  for (const auto& region : regions) region->admit(call, frontend_);
  for (const auto& region : regions) region->advance(call, frontend_);

  std::vector<Milestone> to_start;
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    LazyStorage& storage = *call.storages[i];
    prepare_use(storage, stream, operands[i].written, to_start);
    // A lost storage starts afresh if the op replaces all of it.
    if (failure_of(storage) && operands[i].overwrites(storage.bytes)) set_value(storage, nullptr);
  }
  stream.append(call);
  used_.store(true, std::memory_order_relaxed);
  lock.unlock();

  for (const Milestone& other : to_start) other.stream->start(other.ticket);
  if (runner_.is_observed() && !call.signature->fragment && !is_collective(*call.signature))
    runner_.note_unlowered(call.signature->name(), call.site);
  if (eager && regions.empty()) flush_stream(stream, {Cause::Eager});
}

void Tracer::note_unlowered(const std::string& op) {
  if (runner_.is_observed()) runner_.note_unlowered(op, frontend_.current_site());
}

void Tracer::flush(Cause cause) {
  refuse_in_full_graph("a sync");
  for (Stream& stream : own_streams()) flush_stream(stream, trigger_here(cause));
  retire_ended_threads();
}

void Tracer::flush_stream(Stream& stream, Trigger trigger) {
  std::unique_lock lock(mutex_);
  stream.end_tape(std::move(trigger));
  const Ticket last = stream.last();
  lock.unlock();
  stream.start(last);
  // Another thread may be the one that runs it.
  if (queues_.empty()) stream.finish(last);
  raise_any_failure(stream);
}

void Tracer::wait() {
  for (Stream& stream : own_streams()) {
    std::unique_lock lock(mutex_);
    const Ticket last = stream.last();
    lock.unlock();
    stream.finish(last);
    raise_any_failure(stream);
  }
}

void Tracer::finish_all_threads(Cause cause) {
  if (disowned_ || Stream::is_running_here()) return;
  for (Stream* stream : all_streams()) finish_stream(*stream, {cause});
}

void Tracer::shut_down() {
  for (Stream* stream : all_streams()) {
    std::unique_lock lock(mutex_);
    const Ticket last = stream->last();
    lock.unlock();
    stream->finish(last);
    print_if_unseen(stream->take_failed_job());
  }
}

void Tracer::finish_stream(Stream& stream, Trigger trigger) {
  std::unique_lock lock(mutex_);
  stream.end_tape(std::move(trigger));
  const Ticket last = stream.last();
  lock.unlock();
  stream.finish(last);
}

// Leaves the stream with no work and no failure. Gives the job that had failed, if one had.
std::shared_ptr<const Job> Tracer::recover(Stream& stream) {
  finish_stream(stream, {Cause::OtherThread});
  return stream.take_failed_job();
}

void Tracer::raise_any_failure(Stream& stream) {
  if (!stream.has_failed()) return;
  // Null if a signal handler has raised it meanwhile.
  if (const std::shared_ptr<const Job> failed = recover(stream)) frontend_.rethrow(*failed->error);
}

void Tracer::replay(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
                    RunReport& report) {
  Stream& stream = own_streams()[job->device];
  raise_any_failure(stream);
  runner_.prepare(report);

  std::unique_lock lock(mutex_);
  used_ = true;
  bool depends_on_tape = stream.tape().has_effects();
  uint64_t first_result = LazyStorage::next_serial();
  for (size_t s = 0; s < storages.size(); ++s) {
    LazyStorage* storage = storages[s];
    if (storage == nullptr) continue;
    if (const FailureRef failure = failure_of(*storage)) {
      lock.unlock();
      raise_for_lost(*failure, frontend_);
    }
    depends_on_tape |= (storage->is_pending() && storage->writer == &stream) ||
                       (job->wanted[s] && stream.tape().find(*storage) >= 0);
    if (!job->tape->slots()[s].is_input) {
      first_result = std::min(first_result, storage->serial);
    } else if (!storage->future && !storage->is_pending()) {
      detach_from_others(*storage, nullptr);
      set_value(*storage, zeros(storage->bytes));
    }
  }
  if (depends_on_tape) {
    ++runtime::counter("DynamoSyncInputExecuteTime");
    stream.end_tape({Cause::CompiledInputs});
  }
  std::vector<Milestone> started_with_the_job;
  for (size_t s = 0; s < storages.size(); ++s) {
    if (storages[s] == nullptr) continue;
    prepare_use(*storages[s], stream, job->wanted[s], started_with_the_job);
    job->data[s] = storages[s]->future;
  }
  job->first_later_storage = first_result;
  stream.add(job, storages, report.trigger);
  const Ticket ticket = stream.last();
  lock.unlock();

  stream.start(ticket, &report);
  if (queues_.empty()) stream.finish(ticket);
  raise_any_failure(stream);
}

void Tracer::replay_on_host(Job& job, RunReport& report) {
  if (disowned_) check_usable();
  runner_.prepare(report);
  job.variant = report.variant;
  job.results = job.data;
  job.first_later_storage = UINT64_MAX;
  runner_.execute(job, &report);
  runner_.finish(report, job.error != nullptr);
  if (job.error) std::rethrow_exception(*job.error);
}

BufferRef Tracer::value(LazyStorage& storage, std::string_view op, bool to_write) {
  if (Capture::current() != nullptr) throw CaptureRefused(concat(op, " needs values"));
  refuse_in_full_graph(op);
  Stream& stream = own_streams()[storage.device];
  for (;;) {
    // An op with an effect may fail, and eager would have raised that before this read.
    std::unique_lock lock(mutex_);
    const Trigger trigger = trigger_here(Cause::Read, op);
    if (stream.tape().has_effects() || (to_write && stream.tape().find(storage) >= 0))
      stream.end_tape(trigger);
    const Milestone writer = flush_writer(storage, stream, trigger);
    const Ticket own = to_write ? stream.last() : stream.last_with_effects();
    FutureRef future = storage.future;
    lock.unlock();

    stream.finish(own);
    if (writer.stream != nullptr) writer.stream->finish(writer.ticket);
    raise_any_failure(stream);
    if (future && future->failure) raise_for_lost(*future->failure, frontend_);
    if (future && !to_write) return future->value();

    lock.lock();
    // Another thread has written it meanwhile.
    if (storage.future != future || storage.is_pending()) continue;
    future.reset();
    return own_value(storage);
  }
}

// Gives a computed or uninitialised storage a buffer on the host that nothing else has.
BufferRef Tracer::own_value(LazyStorage& storage) {
  detach_from_others(storage, nullptr);
  if (!storage.future) set_value(storage, zeros(storage.bytes));
  set_value(storage, std::make_shared<FutureBuffer>(storage.future->value()));
  runtime::make_exclusive(storage.future->buffer);
  return storage.future->buffer;
}

BufferRef Tracer::peek(const LazyStorage& storage) {
  if (Capture::current() != nullptr) return nullptr;
  check_usable();
  const std::scoped_lock lock(mutex_);
  const BufferRef buffer =
      storage.future && is_computed(storage) ? storage.future->value() : nullptr;
  return buffer && buffer->is_on_host() ? buffer : nullptr;
}

void Tracer::assign(LazyStorage& storage, BufferRef buffer) {
  auto future = std::make_shared<FutureBuffer>(std::move(buffer));
  if (const Capture* capture = Capture::current()) {
    if (capture->tape->find(storage) >= 0)
      throw CaptureRefused("a copy from the host replaces a captured tensor");
    storage.future = std::move(future);
    return;
  }
  check_usable();
  const std::scoped_lock lock(mutex_);
  used_ = true;
  detach_from_others(storage, nullptr);
  set_value(storage, std::move(future));
}

bool Tracer::has_value(const LazyStorage& storage) {
  if (const Capture* capture = Capture::current())
    return storage.future || capture->tape->writes(storage);
  check_usable();
  const std::scoped_lock lock(mutex_);
  return storage.future || storage.is_pending();
}

bool Tracer::is_pending(const LazyStorage& storage) {
  check_usable();
  const std::scoped_lock lock(mutex_);
  return storage.is_pending();
}

bool Tracer::is_lost(const LazyStorage& storage) {
  if (Capture::current() != nullptr) return false;
  check_usable();
  const std::scoped_lock lock(mutex_);
  return failure_of(storage) != nullptr;
}

void Tracer::enter(const std::shared_ptr<Region>& region) {
  for (Stream& stream : own_streams()) {
    if (open_regions().empty() && region->flushes)
      flush_stream(stream, {Cause::RegionEntry, {}, region->name + "_clear_pending"});
  }
  open_regions().push_back(region);
}

void Tracer::leave(Region& region, bool succeeded) {
  std::erase_if(open_regions(), [&](const auto& open) { return open.get() == &region; });
  // As in eager, what ran before an exception has taken effect.
  for (Stream& stream : own_streams()) {
    if (open_regions().empty() && region.flushes)
      flush_stream(stream, {Cause::RegionExit, {}, region.name});
  }
  if (!succeeded) return;
  const std::scoped_lock lock(mutex_);
  region.admit_end(frontend_);
  region.commit();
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

void Tracer::inspect(const std::function<void(const Tape&)>& work, int device,
                     std::span<const LazyStorage* const> storages) {
  const Stream& own = own_streams().at(device);
  const std::scoped_lock lock(mutex_);
  const auto pending = std::ranges::find_if(storages, &LazyStorage::is_pending);
  work(pending != storages.end() ? (*pending)->writer->tape() : own.tape());
}

}  // namespace tarry::trace
