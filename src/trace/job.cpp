#include "trace/job.h"

#include <algorithm>

#include "ir/text.h"
#include "trace/interpreter.h"

namespace tarry::trace {
namespace {

using runtime::BufferRef;

// The job's buffers, which it has to itself while it runs, and gives back however that ends.
class Values {
 public:
  explicit Values(Job& job) : buffers(job.data.size()), job_(job) {
    const std::scoped_lock lock(FutureBuffer::moving);
    for (size_t s = 0; s < buffers.size(); ++s) {
      const std::shared_ptr<FutureBuffer>& future = job.data[s];
      if (!future) continue;
      buffers[s] =
          job.wanted[s] || future.use_count() == 1 ? std::move(future->buffer) : future->buffer;
    }
  }
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;

  ~Values() {
    const std::scoped_lock lock(FutureBuffer::moving);
    for (size_t s = 0; s < buffers.size(); ++s) {
      FutureBuffer* future = job_.data[s].get();
      if (job_.wanted[s]) {
        if (buffers[s] || !future->failure) future->failure = buffers[s] ? nullptr : job_.failure;
        std::swap(future->buffer, buffers[s]);
      } else if (future != nullptr && !job_.tape->slots()[s].written && buffers[s] &&
                 !buffers[s]->is_on_host()) {
        std::swap(future->buffer, buffers[s]);
      }
    }
  }

  bool has_all_inputs() const {
    for (size_t s = 0; s < buffers.size(); ++s) {
      if (job_.tape->slots()[s].is_input && !buffers[s]) return false;
    }
    return true;
  }

  std::vector<BufferRef> buffers;

 private:
  Job& job_;
};

void run_program(Job& job, Values& values, const runtime::Monitor& monitor, Journal& journal) {
  std::vector<BufferRef> outputs =
      job.variant->executable->run({values.buffers, job.words, monitor, &journal, job.device});
  auto output = outputs.begin();
  for (size_t s = 0; s < values.buffers.size(); ++s) {
    if (job.variant->computes[s]) values.buffers[s] = std::move(*output++);
  }
  job.compiled = true;
}

void fail(Job& job, std::string why) {
  ++Job::failures;
  job.failure = std::make_shared<const std::string>(std::move(why));
}

}  // namespace

void perform(Job& job, Frontend& frontend, const runtime::Monitor& monitor) {
  Values values(job);
  Journal journal(*job.tape);
  const Interpretation op_by_op{*job.tape,      job.words, job.wanted,
                                values.buffers, monitor,   &journal};
  try {
    if (job.variant) return run_program(job, values, monitor, journal);
  } catch (const std::exception& error) {
    // Otherwise the inputs are whole, and running op by op finds out what eager would do.
    if (dynamic_cast<const runtime::DeviceError*>(&error) != nullptr || !values.has_all_inputs() ||
        !journal.is_complete()) {
      const std::string step =
          "the step that ends at " + frontend.describe(job.tape->entries().back().site);
      fail(job, concat(step, " was to compute it, and failed: ", error.what()));
      interpret(op_by_op, true);
      throw runtime::DeviceError(concat(error.what(), " (Raised by ", step, ".)"));
    }
  }
  const std::optional<Failure> failure = interpret(op_by_op);
  if (!failure) return;
  const std::string culprit =
      concat(failure->signature->name(), ", called at ", frontend.describe(failure->site));
  fail(job, concat("it was to be computed by or after ", culprit, ", which failed."));
  failure->signature->rethrow(failure->error, concat("Raised by ", culprit, '.'));
}

void abandon(Job& job, std::shared_ptr<const std::string> failure) {
  ++Job::failures;
  job.failure = std::move(failure);
  Values values(job);
  interpret({*job.tape, job.words, job.wanted, values.buffers}, true);
}

}  // namespace tarry::trace
