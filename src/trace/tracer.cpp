#include "trace/tracer.h"

#include <algorithm>
#include <cstdio>

#include "ir/text.h"
#include "runtime/metrics.h"
#include "trace/tape/collective.h"
#include "trace/tape/dry_run.h"
#include "trace/tape/recording.h"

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

FailureRef first_lost_operand(const OpCall& call) {
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    FailureRef failure = failure_of(*call.storages[i]);
    if (failure && !operands[i].overwrites(call.storages[i]->bytes)) return failure;
  }
  return nullptr;
}

FutureRef zeros(int64_t bytes) {
  return std::make_shared<FutureBuffer>(std::make_shared<runtime::Zeros>(bytes));
}

bool zeroes_a_new_storage(const OpCall& call) {
  if (call.signature->name() != "aten::zero_") return false;
  const LazyStorage& storage = *call.storages[0];
  return !storage.future && !storage.is_pending() &&
         call.signature->operands[0].overwrites(storage.bytes);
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

// Gives the job that computes the storage's value, and ends a tape for it if need be. `trigger` is
// the reason to give if that tape is the `user`'s own.
Event flush_writer(const LazyStorage& storage, const Stream& user, const Trigger& trigger = {}) {
  if (storage.is_pending())
    storage.writer->end_tape(storage.writer == &user ? trigger : Trigger{Cause::OtherThread});
  return {storage.writer, storage.ticket};
}

// Whether the stream's tape must run before a captured one, on these storages, can.
bool comes_first(const Stream& stream, const Job& job, std::span<LazyStorage* const> storages) {
  for (size_t s = 0; s < storages.size(); ++s) {
    const int slot = storages[s] != nullptr ? stream.tape().find(*storages[s]) : -1;
    if (slot >= 0 && (job.wanted[s] || stream.tape().slots()[slot].written)) return true;
  }
  return stream.tape().has_effects();
}

bool ends_a_step(Cause cause) {
  return cause == Cause::Sync || cause == Cause::OptimizerStep || cause == Cause::RegionExit;
}

void print_unseen_failures(Stream& stream) {
  while (const FailureRef failure = stream.take_failure().failure) {
    if (failure->was_raised) continue;
    std::fprintf(stderr, "Tarry: a thread left a tensor that has no value: %s\n",
                 failure->why.c_str());
  }
}

}  // namespace

Tracer::Tracer(Frontend& frontend, const Backends& backends, const Profiler& profiler)
    : frontend_(frontend),
      device_count_(backends.device_count),
      runner_(frontend, backends, profiler),
      streams_(frontend, runner_, backends) {}

void Tracer::check_usable() const {
  if (disowned_) {
    throw std::runtime_error(
        "The xla device cannot be used in a forked child of a process that has used it. "
        "Start child processes with the 'spawn' method.");
  }
  if (Stream::is_running_here())
    throw std::runtime_error("A custom op used the xla device while it was running a program.");
}

StreamTable::Streams& Tracer::own_streams() {
  check_usable();
  if (StreamTable::Streams* known = streams_.own()) return *known;
  retire_ended_threads();
  const std::scoped_lock lock(mutex_);
  return streams_.add_this_thread();
}

std::vector<Stream*> Tracer::all_streams() {
  const std::scoped_lock lock(mutex_);
  return streams_.all();
}

// Runs what threads that have ended left pending, so that its effects happen and its memory goes.
void Tracer::retire_ended_threads() {
  std::unique_lock lock(mutex_);
  while (const std::optional<StreamTable::Claim> ended = streams_.claim_an_ended_thread()) {
    lock.unlock();
    for (Stream& stream : ended->streams()) {
      finish_step(stream);
      print_unseen_failures(stream);
    }
    lock.lock();
    StreamTable::free(*ended);
  }
}

// Orders the `user` stream's next use of a storage after other threads' earlier uses. The jobs that
// it then depends on are added to `to_start`.
void Tracer::prepare_use(LazyStorage& storage, Stream& user, bool writes,
                         std::vector<Event>& to_start) {
  if (storage.writer == &user && storage.is_pending()) return;
  if (storage.writer != &user && !is_computed(storage))
    user.depend_on(to_start.emplace_back(flush_writer(storage, user)));
  if (writes) streams_.detach(storage, &user);
}

void Tracer::record(const OpCall& call) {
  if (const DryRun* dry_run = DryRun::current()) return dry_run->tape->append(call);
  Stream& stream = own_streams()[call.storages.empty() ? 0 : call.storages[0]->device];
  const std::vector<std::shared_ptr<Region>>& regions = open_regions();
  std::unique_lock lock(mutex_);
  // An optimizer's new state is then an input, as it is later, so that the step is compiled once.
  if (stream.is_in_first_update() && runner_.has_accelerator() && zeroes_a_new_storage(call))
    return set_value(*call.storages[0], zeros(call.storages[0]->bytes));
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

  std::vector<Event> to_start;
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    LazyStorage& storage = *call.storages[i];
    prepare_use(storage, stream, operands[i].written, to_start);
    // A lost storage starts afresh if the op replaces all of it.
    if (failure_of(storage) && operands[i].overwrites(storage.bytes)) set_value(storage, nullptr);
  }
  if (Recording* recording = Recording::current()) recording->append(call, frontend_);
  stream.append(call);
  used_.store(true, std::memory_order_relaxed);
  lock.unlock();

  for (const Event& other : to_start) other.stream->start(other.ticket);
  if (runner_.is_observed() && !call.signature->fragment && !is_collective(*call.signature))
    runner_.note_unlowered(call.signature->name(), call.site);
  if (eager && regions.empty()) flush_stream(stream, {Cause::Eager});
}

void Tracer::mark_iteration(int device) {
  if (const DryRun* dry_run = DryRun::current()) return dry_run->tape->mark_iteration();
  Stream& stream = own_streams().at(device);
  const std::scoped_lock lock(mutex_);
  if (Recording* recording = Recording::current()) recording->mark_iteration();
  stream.mark_iteration();
}

void Tracer::note_unlowered(const std::string& op) {
  if (runner_.is_observed()) runner_.note_unlowered(op, frontend_.current_site());
}

void Tracer::flush(Cause cause) {
  refuse_in_full_graph("a sync");
  for (Stream& stream : own_streams()) flush_stream(stream, trigger_here(cause));
  retire_ended_threads();
}

Ticket Tracer::end_tape(Stream& stream, Trigger trigger) {
  const std::scoped_lock lock(mutex_);
  stream.end_tape(std::move(trigger));
  return stream.last();
}

Ticket Tracer::last_job(const Stream& stream) {
  const std::scoped_lock lock(mutex_);
  return stream.last();
}

void Tracer::flush_stream(Stream& stream, Trigger trigger) {
  const bool is_last = ends_a_step(trigger.cause);
  std::unique_lock lock(mutex_);
  stream.end_tape(std::move(trigger));
  const Ticket last = stream.last();
  const uint64_t step = stream.step();
  const Ticket awaited = is_last ? stream.end_step() : 0;
  lock.unlock();

  stream.start(last);
  stream.finish(stream.is_asynchronous() ? awaited : last);
  is_last ? raise_any_failure(stream) : raise_failure_of(step, stream);
}

void Tracer::begin_update(bool is_first) {
  StreamTable::Streams& streams = own_streams();
  const std::scoped_lock lock(mutex_);
  for (Stream& stream : streams) stream.begin_update(is_first);
}

std::vector<std::shared_ptr<const Update>> Tracer::end_update() {
  StreamTable::Streams& streams = own_streams();
  std::vector<std::shared_ptr<const Update>> updates;
  const std::scoped_lock lock(mutex_);
  for (Stream& stream : streams) {
    if (auto update = stream.end_update()) updates.push_back(std::move(update));
  }
  return updates;
}

void Tracer::wait() {
  for (Stream& stream : own_streams()) {
    stream.finish(last_job(stream));
    raise_any_failure(stream);
  }
}

void Tracer::finish_all_threads(Cause cause) {
  if (disowned_ || Stream::is_running_here()) return;
  for (Stream* stream : all_streams()) stream->finish(end_tape(*stream, {cause}));
}

void Tracer::shut_down() {
  for (Stream* stream : all_streams()) {
    stream->finish(last_job(*stream));
    print_unseen_failures(*stream);
  }
}

// Leaves the stream with no work.
void Tracer::finish_step(Stream& stream) {
  std::unique_lock lock(mutex_);
  stream.end_tape({Cause::OtherThread});
  stream.end_step();
  const Ticket last = stream.last();
  lock.unlock();
  stream.finish(last);
}

void Tracer::raise_any_failure(Stream& stream) {
  if (!stream.has_failed()) return;
  Recording::note_error();
  finish_step(stream);
  frontend_.note_failure();
  // There is none if a signal handler has raised it meanwhile.
  if (const auto error = stream.take_failure().error) frontend_.rethrow(*error);
}

// An earlier step's error waits for the end of this one, which raising it here would cut short.
void Tracer::raise_failure_of(uint64_t step, Stream& stream) {
  if (stream.has_failed_in(step)) raise_any_failure(stream);
}

void Tracer::replay(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
                    RunReport& report, bool waits) {
  if (Recording* recording = Recording::current())
    recording->refuse("it calls a compiled graph that has tensors on the CPU");
  Stream& stream = own_streams()[job->device];
  // A call that changes the host, or is an optimizer's update, must not start if an earlier failure
  // costs it an argument, which may still be pending.
  if (waits || stream.is_updating()) {
    stream.finish(last_job(stream));
    if (stream.has_failed()) stream.finish(end_tape(stream, {Cause::CompiledInputs}));
  }
  raise_failure_of(stream.step(), stream);
  if (!runner_.has_accelerator()) runner_.prepare(report);

  std::unique_lock lock(mutex_);
  used_ = true;
  for (const LazyStorage* storage : storages) {
    if (const FailureRef failure = storage != nullptr ? failure_of(*storage) : nullptr) {
      lock.unlock();
      raise_any_failure(stream);
      raise_for_lost(*failure, frontend_);
    }
  }
  if (comes_first(stream, *job, storages)) {
    ++runtime::counter("DynamoSyncInputExecuteTime");
    stream.end_tape({Cause::CompiledInputs});
  }
  bind_and_add(job, storages, stream, report.trigger);
  const Ticket ticket = stream.last();
  // Raised from a later call, this one's error would cost the user that call's results.
  stream.await_checks();
  const Ticket checks = stream.end_step();
  lock.unlock();

  stream.start(ticket, &report);
  // Another thread may be the one that runs it.
  stream.finish(stream.is_asynchronous() && !waits ? checks : ticket);
  raise_failure_of(job->step, stream);
}

void Tracer::bind_and_add(const std::shared_ptr<Job>& job, std::span<LazyStorage* const> storages,
                          Stream& stream, const Trigger& trigger) {
  // If the job fails, eager would not have returned its results, so they count as later storages.
  uint64_t first_result = LazyStorage::next_serial();
  std::vector<Event> started_with_the_job;
  for (size_t s = 0; s < storages.size(); ++s) {
    if (storages[s] == nullptr) continue;
    LazyStorage& storage = *storages[s];
    prepare_use(storage, stream, job->wanted[s], started_with_the_job);
    if (!job->tape->slots()[s].is_input) {
      first_result = std::min(first_result, storage.serial);
    } else if (!storage.future) {
      own_value(storage);
    }
    job->data[s] = storage.future;
  }
  job->first_later_storage = first_result;
  stream.add(job, storages, trigger);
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

BufferRef Tracer::value(LazyStorage& storage, std::string_view op, bool to_write,
                        std::optional<uint64_t> step) {
  if (DryRun::current() != nullptr) throw CaptureRefused(concat(op, " needs values"));
  refuse_in_full_graph(op);
  if (Recording* recording = Recording::current()) {
    recording->refuse(
        concat("it reads a value: ", op, " at ", frontend_.describe(frontend_.current_site())));
  }
  Stream& stream = own_streams()[storage.device];
  for (;;) {
    // An op with an effect may fail, and eager would have raised that before this read.
    std::unique_lock lock(mutex_);
    const Trigger trigger = trigger_here(Cause::Read, op);
    // In a loop, the next step's read would raise this step's error, and so cut that step short.
    stream.await_checks();
    if (stream.tape().has_effects() || (to_write && stream.tape().find(storage) >= 0))
      stream.end_tape(trigger);
    const Event writer = flush_writer(storage, stream, trigger);
    // Reading a sharded value may gather it from other processes, which all do so in one order.
    const bool may_gather = LazyStorage::any_is_sharded && runner_.device_backend().processes() > 1;
    const Ticket own = to_write || may_gather ? stream.last() : stream.last_with_effects();
    FutureRef future = storage.future;
    lock.unlock();

    stream.finish(own);
    if (writer.stream != nullptr) writer.stream->finish(writer.ticket);
    step ? raise_failure_of(*step, stream) : raise_any_failure(stream);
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
  streams_.detach(storage);
  if (!storage.future) set_value(storage, zeros(storage.bytes));
  set_value(storage, std::make_shared<FutureBuffer>(storage.future->value()));
  runtime::make_exclusive(storage.future->buffer);
  return storage.future->buffer;
}

BufferRef Tracer::peek(const LazyStorage& storage) {
  if (DryRun::current() != nullptr) return nullptr;
  check_usable();
  const std::scoped_lock lock(mutex_);
  const BufferRef buffer =
      storage.future && is_computed(storage) ? storage.future->value() : nullptr;
  return buffer && buffer->is_on_host() ? buffer : nullptr;
}

void Tracer::assign(LazyStorage& storage, BufferRef buffer) {
  auto future = std::make_shared<FutureBuffer>(std::move(buffer));
  if (const DryRun* dry_run = DryRun::current()) {
    if (dry_run->tape->find(storage) >= 0)
      throw CaptureRefused("a copy from the host replaces a captured tensor");
    storage.future = std::move(future);
    return;
  }
  check_usable();
  if (Recording* recording = Recording::current(); recording && recording->knows(storage)) {
    recording->refuse("it copies from the CPU into a tensor that has a value at " +
                      frontend_.describe(frontend_.current_site()));
  }
  const std::scoped_lock lock(mutex_);
  used_ = true;
  streams_.detach(storage);
  set_value(storage, std::move(future));
}

bool Tracer::has_value(const LazyStorage& storage) {
  if (const DryRun* dry_run = DryRun::current())
    return storage.future || dry_run->tape->writes(storage);
  check_usable();
  const std::scoped_lock lock(mutex_);
  return storage.future || storage.is_pending();
}

bool Tracer::is_pending(const LazyStorage& storage) {
  check_usable();
  const std::scoped_lock lock(mutex_);
  return storage.is_pending();
}

const ir::Sharding* Tracer::sharding(const LazyStorage& storage) {
  if (DryRun::current() != nullptr) return storage.sharding;
  check_usable();
  const std::scoped_lock lock(mutex_);
  return storage.is_pending() ? storage.sharding.load() : sharding_of(storage);
}

void Tracer::shard(LazyStorage& storage, const ir::Sharding* sharding) {
  LazyStorage::any_is_sharded = true;
  storage.sharding = sharding;
  if (sharding != nullptr || DryRun::current() != nullptr) return;
  const std::scoped_lock lock(mutex_);
  if (storage.future) storage.future->sharding = nullptr;
}

bool Tracer::is_lost(const LazyStorage& storage) {
  if (DryRun::current() != nullptr) return false;
  check_usable();
  std::unique_lock lock(mutex_);
  if (Stream* const writer = storage.writer;
      writer != nullptr && !storage.is_pending() && !writer->is_done(writer->last_with_checks())) {
    const Ticket ticket = storage.ticket;
    lock.unlock();
    writer->finish(ticket);
    lock.lock();
  }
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
      flush_stream(stream, {Cause::RegionExit, {}, region.name, region.will_repeat});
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
