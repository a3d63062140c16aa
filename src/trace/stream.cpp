#include "trace/stream.h"

#include <algorithm>
#include <utility>

#include "trace/tape/lower.h"

namespace tarry::trace {
namespace {

// How often a waiting thread looks for Ctrl-C.
constexpr std::chrono::milliseconds kSignalInterval{50};

thread_local bool running_here = false;

// The next job's program is chosen by them, before this one has run.
void note_shardings(const Job& job, const Variant& variant) {
  const std::span<const ir::Sharding* const> shardings = variant.executable->shardings();
  for (size_t s = 0, output = 0; output < shardings.size(); ++s) {
    if (job.wanted[s]) job.results[s]->sharding = shardings[output];
    if (variant.computes[s]) ++output;
  }
}

}  // namespace

bool Stream::is_running_here() { return running_here; }

void Stream::append(const OpCall& call) {
  tape_->append(call);
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < call.storages.size(); ++i) {
    LazyStorage& storage = *call.storages[i];
    if (storage.future) storage.retained_bytes.store(&retained_bytes_, std::memory_order_release);
    if (i < operands.size() && !operands[i].written) continue;
    storage.writer = this;
    storage.ticket = LazyStorage::kPending;
  }
}

void Stream::detach(LazyStorage& storage) {
  const int slot = tape_->find(storage);
  if (slot < 0) return;
  if (tape_->slots()[slot].is_input) retained_bytes_ += storage.bytes;
  storage.retained_bytes = nullptr;
  tape_->detach(storage);
}

void Stream::depend_on(Event event) {
  const auto known = std::ranges::find(prerequisites_, event.stream, &Event::stream);
  if (known == prerequisites_.end()) {
    prerequisites_.push_back(event);
  } else {
    known->ticket = std::max(known->ticket, event.ticket);
  }
}

void Stream::end_tape(Trigger trigger) {
  if (tape_->entries().empty()) return;
  const std::shared_ptr<Tape> tape = std::exchange(tape_, std::make_shared<Tape>());
  tape_->reserve_like(*tape);
  update_start_ = 0;
  auto job = std::make_shared<Job>(Job{tape,
                                       tape->runtime_scalars(),
                                       tape->live_results(),
                                       tape->take_inputs(),
                                       {},
                                       nullptr,
                                       device_});
  std::vector<LazyStorage*> storages;
  storages.reserve(tape->slots().size());
  for (const Slot& slot : tape->slots()) {
    LazyStorage& storage = *storages.emplace_back(slot.storage.get());
    std::atomic<int64_t>* ours = &retained_bytes_;
    if (slot.is_input) storage.retained_bytes.compare_exchange_strong(ours, nullptr);
    // The job is then the only holder of a dead tensor's value, and frees it early.
    if (!storage.alive) storage.future.reset();
  }
  retained_bytes_ = 0;
  if (tape->has_effects() || std::ranges::count(job->wanted, true) > 0) {
    add(std::move(job), storages, std::move(trigger));
  } else {
    prerequisites_.clear();
  }
}

void Stream::add(std::shared_ptr<Job> job, std::span<LazyStorage* const> storages,
                 Trigger trigger) {
  ++last_;
  if (job->tape->has_effects()) last_with_effects_ = last_;
  if (job->tape->checks_values()) last_with_checks_ = last_;
  // Were the step to fail, this rank's later collectives would pair with the wrong ones of others.
  if (job->tape->has_collectives()) await_checks();
  job->step = step_;
  for (const auto& update : job->tape->updates) update->ticket = last_;
  job->results.resize(storages.size());
  for (size_t s = 0; LazyStorage::any_is_sharded && s < storages.size(); ++s) {
    const ir::Sharding* const chosen =
        storages[s] != nullptr ? storages[s]->sharding.load() : nullptr;
    job->shardings.push_back(chosen != nullptr ? chosen
                                               : job->tape->slots()[s].storage->sharding.load());
  }
  for (size_t s = 0; s < storages.size(); ++s) {
    if (!job->wanted[s]) continue;
    LazyStorage& storage = *storages[s];
    storage.future = job->results[s] = std::make_shared<FutureBuffer>(nullptr, storage.serial);
    storage.writer = this;
    storage.ticket = last_;
  }
  const std::scoped_lock lock(mutex_);
  waiting_.push_back({std::move(job), std::move(trigger), prerequisites_});
  // After a captured tape, those of the tape that is being recorded are still to be met.
  if (tape_->entries().empty()) prerequisites_.clear();
}

std::shared_ptr<const Update> Stream::end_update() {
  is_updating_ = false;
  if (update_start_ == tape_->entries().size()) return nullptr;
  await_checks();
  const bool follows_checks = tape_->checks_values() || !is_done(last_with_checks_);
  return tape_->updates.emplace_back(
      std::make_shared<Update>(update_start_, tape_->entries().size(), follows_checks, this));
}

Ticket Stream::end_step() {
  ++step_;
  return std::exchange(awaits_checks_, false) ? last_with_checks_ : 0;
}

void Stream::start(Ticket ticket, RunReport* prepared) {
  while (!is_done(ticket)) {
    std::unique_lock lock(mutex_);
    const Ticket next = started_ + 1;
    if (next > ticket) return;
    const Waiting waiting = waiting_.front();
    lock.unlock();

    for (const Event& other : waiting.prerequisites) other.stream->finish(other.ticket);
    std::optional<RunReport> own;
    if (next != ticket || prepared == nullptr)
      own.emplace(RunReport{*waiting.job->tape, waiting.job->wanted, waiting.trigger});
    RunReport& report = own ? *own : *prepared;
    if (!take_sample(next, *waiting.job, report.sample)) continue;
    if (!has_failed_in(waiting.job->step) && (own || runner_.has_accelerator()))
      runner_.prepare(report);
    launch(next, waiting.job, report);
  }
}

bool Stream::take_sample(Ticket ticket, const Job& job, Sample& sample) {
  const std::scoped_lock lock(mutex_);
  if (started_ >= ticket) return false;
  sample = {placement_of(*job.tape, job.data, job.shardings), job.runtime_scalars};
  if (runner_.has_accelerator() || runner_.is_observed())
    sample.placement.numerics = frontend_.numerics();
  return true;
}

void Stream::launch(Ticket ticket, const std::shared_ptr<Job>& job, RunReport& report) {
  // A custom op's Python must not be interrupted by code that reads the job's tensors.
  const auto shielded = [this, job](const std::function<void()>& work) {
    job->tape->calls_user_code() ? frontend_.without_interruptions(work) : work();
  };
  const bool will_be_abandoned = has_failed_in(job->step);
  const bool may_not_fit = report.variant && report.variant->executable->may_not_fit();
  bool is_mine = false;
  const bool is_queued = queue_ != nullptr && !report.timed && report.trigger.cause != Cause::Eager;
  if (is_queued) {
    wait(std::max<Ticket>(last_not_queued_, ticket - std::min(ticket, kMaxQueued)));
    is_mine =
        claim(ticket, report.variant,
              [=, this, variant = report.variant, apply_settings = frontend_.thread_settings()] {
                apply_settings();
                job->variant = variant;
                shielded([&] { run_queued(ticket, job); });
              });
    report.compiled = report.variant != nullptr;
  } else {
    wait(ticket - 1);
    shielded([&] {
      is_mine = claim(ticket, report.variant);
      if (!is_mine) return;
      job->variant = report.variant;
      run(ticket, job, &report);
    });
  }
  if (is_mine && !will_be_abandoned) runner_.finish(report, !is_queued && job->failure != nullptr);
  // A batch that is too large then raises in its own step, and not in the next.
  if (may_not_fit) wait(ticket);
}

bool Stream::claim(Ticket ticket, const VariantRef& variant, const std::function<void()>& task) {
  const std::scoped_lock lock(mutex_);
  if (started_ >= ticket) return false;
  if (variant) note_shardings(*waiting_.front().job, *variant);
  if (task) {
    queue_->push(task);
  } else {
    last_not_queued_ = ticket;
  }
  started_ = ticket;
  waiting_.pop_front();
  return true;
}

void Stream::run_queued(Ticket ticket, const std::shared_ptr<Job>& job) noexcept {
  try {
    if (!has_failed_in(job->step) && InFlightJob::suits(*job)) {
      in_flight_.emplace_back(ticket, job, in_flight_).when_done([this, ticket] {
        queue_->push([this, ticket] { retire(ticket); });
      });
      return;
    }
  } catch (const runtime::DeviceError& error) {
    job->device_error = error;
  } catch (const std::exception&) {
    // Running it shows whether the host is really out of memory.
    job->device_error.reset();
  }
  retire(ticket);
  if (!is_done(ticket)) run(ticket, job, nullptr);
}

void Stream::retire(Ticket last) noexcept {
  while (!in_flight_.empty() && in_flight_.front().ticket <= last) {
    if (!in_flight_.front().wait()) {
      std::deque<InFlightJob> all;
      all.swap(in_flight_);
      for (auto launched = all.rbegin(); launched != all.rend(); ++launched)
        launched->undo(!all.front().job->device_error);
      for (; !all.empty(); all.pop_front()) run(all.front().ticket, all.front().job, nullptr);
      return;
    }
    const Ticket ticket = in_flight_.front().ticket;
    in_flight_.front().job->data.clear();
    in_flight_.front().job->results.clear();
    in_flight_.pop_front();
    const std::scoped_lock lock(mutex_);
    finished_ = ticket;
    progressed_.notify_all();
  }
}

void Stream::run(Ticket ticket, const std::shared_ptr<Job>& job, RunReport* report) noexcept {
  std::unique_lock lock(mutex_);
  const Unraised latest = unraised_.empty() ? Unraised() : unraised_.back();
  lock.unlock();
  const bool is_abandoned = latest.failure && latest.step == job->step;

  running_here = true;
  try {
    if (is_abandoned) {
      abandon(*job, latest.failure);
    } else if (latest.failure && has_a_lost_input(*job)) {
      perform_around(*job, latest.failure, frontend_);
    } else {
      runner_.execute(*job, report);
    }
  } catch (...) {
    give_up(*job);
  }
  running_here = false;
  // A later job can overwrite these buffers only if this one has let go of them.
  job->data.clear();
  job->results.clear();

  lock.lock();
  if (job->error && !is_abandoned) {
    unraised_.push_back({std::move(job->error), job->failure, job->step});
    has_failed_ = true;
  }
  finished_ = ticket;
  progressed_.notify_all();
}

void Stream::finish(Ticket ticket) {
  start(ticket);
  wait(ticket);
}

void Stream::wait(Ticket ticket) {
  while (!is_done(ticket)) {
    frontend_.while_others_run([&] {
      std::unique_lock lock(mutex_);
      progressed_.wait_for(lock, kSignalInterval, [&] { return is_done(ticket); });
    });
    if (!is_done(ticket)) frontend_.raise_if_interrupted();
  }
}

bool Stream::has_failed_in(uint64_t step) {
  if (!has_failed_) return false;
  const std::scoped_lock lock(mutex_);
  return !unraised_.empty() && unraised_.back().step == step;
}

Stream::Unraised Stream::take_failure() {
  const std::scoped_lock lock(mutex_);
  if (unraised_.empty()) return {};
  Unraised earliest = std::move(unraised_.front());
  unraised_.pop_front();
  has_failed_ = !unraised_.empty();
  return earliest;
}

}  // namespace tarry::trace
