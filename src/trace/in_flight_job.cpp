#include "trace/in_flight_job.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "runtime/owners.h"

namespace tarry::trace {

using runtime::BufferRef;

bool InFlightJob::suits(const Job& job) {
  return job.variant && job.variant->executable->can_launch() && !has_a_lost_input(job);
}

InFlightJob::InFlightJob(Ticket ticket, std::shared_ptr<Job> given,
                         const std::deque<InFlightJob>& earlier)
    : ticket(ticket), job(std::move(given)), unwanted_(job->data.size()) {
  // Those hold their futures only for being undone, which would undo this one first.
  std::unordered_map<const FutureBuffer*, long> held;
  for (const InFlightJob& launched : earlier) {
    for (const FutureRef& future : launched.job->data) ++held[future.get()];
    for (const FutureRef& future : launched.job->results) ++held[future.get()];
  }
  const std::vector<bool>& computes = job->variant->computes;
  std::vector<BufferRef> buffers(job->data.size());
  std::vector<bool> is_taken(buffers.size());
  std::unique_lock lock(FutureBuffer::moving);
  for (size_t s = 0; s < buffers.size(); ++s) {
    const FutureRef& input = job->data[s];
    if (!input) continue;
    is_taken[s] = computes[s] && runtime::owner_count(input) - held[input.get()] == 1;
    buffers[s] = is_taken[s] ? std::move(input->buffer) : input->buffer;
  }
  lock.unlock();

  // An input that has moved to the device stays there, for the next program.
  const auto put_back = [&] {
    const std::scoped_lock moving(FutureBuffer::moving);
    for (size_t s = 0; s < buffers.size(); ++s) {
      if (buffers[s] && (is_taken[s] || !computes[s])) std::swap(job->data[s]->buffer, buffers[s]);
    }
  };
  try {
    launch_ = job->variant->executable->launch(
        {.inputs = buffers, .runtime_scalars = job->runtime_scalars, .device = job->device},
        earlier.empty() ? nullptr : earlier.back().launch_.get());
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
  auto next = launch_->outputs.begin();
  lock.lock();
  for (size_t s = 0; s < buffers.size(); ++s) {
    if (computes[s]) output(s) = std::move(*next++);
  }
}

BufferRef& InFlightJob::output(size_t slot) {
  return job->wanted[slot] ? job->results[slot]->buffer : unwanted_[slot];
}

bool InFlightJob::wait() {
  static runtime::Metric& time = runtime::metric("ExecuteTime");
  try {
    if (!launch_->wait()) return false;
  } catch (const runtime::DeviceError& error) {
    job->device_error = error;
    return false;
  }
  time.add(stopwatch_.nanoseconds());
  return true;
}

void InFlightJob::undo(bool intact) {
  std::vector<BufferRef> freed_after_unlocking(unwanted_.size());
  const std::scoped_lock lock(FutureBuffer::moving);
  for (size_t s = 0; s < unwanted_.size(); ++s) {
    const bool was_donated = job->data[s] && !job->data[s]->buffer;
    (was_donated && intact ? job->data[s]->buffer : freed_after_unlocking[s]) =
        std::exchange(output(s), nullptr);
  }
}

}  // namespace tarry::trace
