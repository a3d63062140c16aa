// A job that its device has been given, and that is not yet known to have succeeded. The next can
// be launched on its results at once, so the device never waits for the host. If a check fails,
// each later program hears of it on the device and changes nothing, and all of them can be undone.
#pragma once

#include <deque>

#include "runtime/metrics.h"
#include "trace/job.h"

namespace tarry::trace {

class InFlightJob {
 public:
  static bool suits(const Job& job);

  // The `earlier` ones are those of its stream. If it throws, the job has not started.
  InFlightJob(Ticket ticket, std::shared_ptr<Job> job, const std::deque<InFlightJob>& earlier);

  void when_done(std::function<void()> notify) { launch_->when_done(std::move(notify)); }
  // False if a check failed, or the device did. The job then has its `device_error`.
  bool wait();
  // Leaves the job as it was before the launch, once the later ones have been undone. What a device
  // that failed was donated is not `intact`, and stays lost.
  void undo(bool intact);

  const Ticket ticket;
  const std::shared_ptr<Job> job;

 private:
  runtime::BufferRef& output(size_t slot);

  runtime::Stopwatch stopwatch_;
  std::shared_ptr<runtime::Launch> launch_;
  std::vector<runtime::BufferRef> unwanted_;  // by slot: outputs that have no future
};

}  // namespace tarry::trace
