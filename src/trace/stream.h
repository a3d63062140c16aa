// One device: the tape that is being recorded, and the jobs that are queued.
#pragma once

#include "runtime/queue.h"
#include "trace/job.h"

namespace tarry::trace {

// Belongs to the tracer's lock, except for `wait`.
//
// Once a queued job has failed, later ones are abandoned until the failure has been raised, and so
// is the tape. That leaves what eager would have, had the failing op raised at once.
class Stream {
 public:
  using Ticket = runtime::Queue::Ticket;
  static constexpr Ticket kMaxQueued = 4;

  Stream(Frontend& frontend, int device) : frontend_(frontend), device_(device) {}

  Tape& tape() const { return *tape_; }
  // Ends the tape, and gives the job that computes its `wanted` slots.
  std::shared_ptr<Job> take(std::vector<bool> wanted);

  void wait_for_room() { wait(queue_.last() - std::min(queue_.last(), kMaxQueued - 1)); }
  void enqueue(const std::shared_ptr<Job>& job);
  Ticket last() const { return queue_.last(); }
  // What a read must wait for, to see the future's value and any failure before it.
  Ticket ticket_for(const FutureBuffer* future) const {
    return std::max(last_with_effects_, future != nullptr ? future->ticket : 0);
  }
  bool is_done(Ticket ticket) const { return queue_.is_done(ticket); }
  // Can be interrupted.
  void wait(Ticket ticket);
  void raise_any_failure();

 private:
  Frontend& frontend_;
  int device_;
  std::shared_ptr<Tape> tape_ = std::make_shared<Tape>();
  Ticket last_with_effects_ = 0;
  // The queue's thread writes these two before it sets `failed_`.
  std::exception_ptr error_;
  std::shared_ptr<const std::string> failure_;
  std::atomic<bool> failed_ = false;
  runtime::Queue queue_;
};

}  // namespace tarry::trace
