#include "trace/stream.h"

#include <utility>

#include "runtime/metrics.h"

namespace tarry::trace {

std::shared_ptr<Job> Stream::take(std::vector<bool> wanted) {
  const std::shared_ptr<Tape> tape = std::exchange(tape_, std::make_shared<Tape>());
  tape_->reserve_like(*tape);
  auto job = std::make_shared<Job>(Job{tape, tape->words(), std::move(wanted)});
  job->device = device_;
  job->data.reserve(job->wanted.size());
  for (const Slot& slot : tape->slots()) {
    LazyStorage& storage = *slot.storage;
    if (job->wanted[job->data.size()] && !storage.future)
      storage.future = std::make_shared<FutureBuffer>();
    job->data.push_back(storage.alive ? storage.future : std::move(storage.future));
  }
  tape->release_storages();
  return job;
}

void Stream::enqueue(const std::shared_ptr<Job>& job) {
  const Ticket ticket = queue_.last() + 1;
  for (size_t s = 0; s < job->wanted.size(); ++s) {
    if (job->wanted[s]) job->data[s]->ticket = ticket;
  }
  if (job->tape->has_effects()) last_with_effects_ = ticket;
  queue_.push([this, job, apply_settings = frontend_.thread_settings()] {
    if (failed_) return abandon(*job, failure_);
    const runtime::Stopwatch stopwatch;
    try {
      apply_settings();
      perform(*job, frontend_);
    } catch (...) {
      error_ = std::current_exception();
      failure_ = job->failure;
      failed_ = true;
    }
    runtime::metric("ExecuteTime").add(stopwatch.nanoseconds());
  });
}

void Stream::wait(Ticket ticket) {
  constexpr std::chrono::milliseconds kPatience{50};
  while (!queue_.is_done(ticket)) {
    frontend_.while_others_run([&] { queue_.wait_for(ticket, kPatience); });
    frontend_.raise_if_interrupted();
  }
}

void Stream::raise_any_failure() {
  if (!failed_) return;
  wait(queue_.last());
  abandon(*take(tape_->live_results()), failure_);
  failed_ = false;
  std::rethrow_exception(std::exchange(error_, nullptr));
}

}  // namespace tarry::trace
