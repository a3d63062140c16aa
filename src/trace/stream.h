// The work of one thread on one device: the tape that it is recording, and the jobs that its
// earlier tapes became.
//
// Jobs run in order. Ending a tape only adds a job to the list, which is quick and is done under
// the tracer's lock. Starting the job, which may compile it, and running it take no lock. Any
// thread that needs a job's results may start it, so nothing waits for a thread that is idle, has
// ended, or was interrupted on its way there.
//
// A *step* is the jobs up to a sync or a compiled call. After a job fails, the rest of its step is
// abandoned, which leaves the state that eager would, had the failing op raised at once. Later
// steps run, except for their ops that need a lost value. The stream's own thread raises each error
// once.
#pragma once

#include <condition_variable>
#include <deque>

#include "runtime/queue.h"
#include "trace/in_flight_job.h"
#include "trace/runner.h"

namespace tarry::trace {

// A point in a stream's work: its jobs up to this ticket.
struct Event {
  Stream* stream = nullptr;
  Ticket ticket = 0;
};

class Stream {
 public:
  // How far recording may run ahead of asynchronous execution.
  static constexpr Ticket kMaxQueued = 4;

  // A failure that the stream's thread has yet to raise.
  struct Unraised {
    std::shared_ptr<const std::exception_ptr> error;
    FailureRef failure;
    uint64_t step = 0;
  };

  // With a `queue`, execution is asynchronous. Without, a job runs on the thread that starts it.
  Stream(Frontend& frontend, Runner& runner, runtime::Queue* queue, int device)
      : frontend_(frontend), runner_(runner), queue_(queue), device_(device) {}

  // Whether this thread is in the middle of a job, as it is during a custom op.
  static bool is_running_here();

  int device() const { return device_; }
  bool is_asynchronous() const { return queue_ != nullptr; }

  // These need the tracer's lock.
  const Tape& tape() const { return *tape_; }
  void append(const OpCall& call);
  void mark_iteration() { tape_->mark_iteration(); }
  void detach(LazyStorage& storage);
  // The memory of dead tensors that only the tape keeps.
  int64_t retained_bytes() const { return retained_bytes_; }
  // The next job that is added will not start before another stream has reached `event`.
  void depend_on(Event event);
  // Adds the job that computes the tape's live results, if it has any, and starts a new tape.
  void end_tape(Trigger trigger);
  // Adds a job that has its `data`. `storages` has, by slot, those that take the wanted values.
  void add(std::shared_ptr<Job> job, std::span<LazyStorage* const> storages, Trigger trigger);
  // These two bracket the ops of an optimizer's step. The second gives null if it recorded none.
  void begin_update(bool is_first) {
    is_first_update_ = is_first;
    update_start_ = tape_->entries().size();
    is_updating_ = true;
  }
  bool is_updating() const { return is_updating_; }
  bool is_in_first_update() const { return is_updating_ && is_first_update_; }
  std::shared_ptr<const Update> end_update();
  // For a step whose error must be raised before the next step begins.
  void await_checks() { awaits_checks_ = true; }
  // Gives the job that the thread is to wait for, or 0.
  Ticket end_step();
  uint64_t step() const { return step_; }
  Ticket last() const { return last_; }
  Ticket last_with_effects() const { return last_with_effects_; }
  Ticket last_with_checks() const { return last_with_checks_; }

  // These must be called without it, and can be interrupted.
  //
  // Runs or queues the jobs up to `ticket` that nobody has started. If the last of them is a
  // replay, `prepared` is its report, which on the CPU engine has its program already.
  void start(Ticket ticket, RunReport* prepared = nullptr);
  // Likewise, and waits until they are done.
  void finish(Ticket ticket);

  // These may be called with or without it.
  bool is_done(Ticket ticket) const { return finished_ >= ticket; }
  bool has_failed() const { return has_failed_; }
  bool has_failed_in(uint64_t step);
  // The earliest that has yet to be raised, with null members if there is none.
  Unraised take_failure();

 private:
  struct Waiting {
    std::shared_ptr<Job> job;
    Trigger trigger;
    std::vector<Event> prerequisites;
  };

  void launch(Ticket ticket, const std::shared_ptr<Job>& job, RunReport& report);
  // True for the one thread that is to run the job. With a `task`, it also queues that.
  bool claim(Ticket ticket, const VariantRef& variant, const std::function<void()>& task = {});
  // Fills in what the job is to run on. False if another thread has claimed it.
  bool take_sample(Ticket ticket, const Job& job, Sample& sample);
  // These two are the queue's. The first launches the job, if it can, and otherwise runs it.
  void run_queued(Ticket ticket, const std::shared_ptr<Job>& job) noexcept;
  void retire(Ticket last) noexcept;
  void run(Ticket ticket, const std::shared_ptr<Job>& job, RunReport* report) noexcept;
  void wait(Ticket ticket);

  Frontend& frontend_;
  Runner& runner_;
  runtime::Queue* queue_;
  int device_;

  std::deque<InFlightJob> in_flight_;  // only the queue's thread uses it

  // Guarded by the tracer's lock.
  std::shared_ptr<Tape> tape_ = std::make_shared<Tape>();
  std::vector<Event> prerequisites_;
  Ticket last_ = 0;
  Ticket last_with_effects_ = 0;
  Ticket last_with_checks_ = 0;
  uint64_t step_ = 0;
  bool awaits_checks_ = false;
  size_t update_start_ = 0;
  bool is_updating_ = false;
  bool is_first_update_ = false;
  std::atomic<int64_t> retained_bytes_ = 0;

  // Guarded by `mutex_`, under which nothing else is ever waited for.
  std::mutex mutex_;
  std::condition_variable progressed_;
  std::deque<Waiting> waiting_;  // the first has the ticket after `started_`
  Ticket started_ = 0;
  std::deque<Unraised> unraised_;
  std::atomic<Ticket> last_not_queued_ = 0;
  std::atomic<Ticket> finished_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace tarry::trace
