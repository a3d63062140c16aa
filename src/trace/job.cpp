#include "trace/job.h"

#include <algorithm>
#include <utility>

#include "ir/text.h"
#include "runtime/out_of_memory.h"
#include "runtime/owners.h"
#include "trace/interpreter.h"
#include "trace/tape/recording.h"

namespace tarry::trace {
namespace {

using runtime::BufferRef;

// Made in advance, for when nothing can be.
// NOLINTBEGIN(bugprone-throwing-static-initialization)
const auto kOutOfMemory =
    std::make_shared<const std::exception_ptr>(std::make_exception_ptr(std::bad_alloc()));
const FailureRef kLostToMemory(new Failure{"memory ran out as it was computed.", UINT64_MAX});
// NOLINTEND(bugprone-throwing-static-initialization)

// The job's buffers while it runs. However that ends, they are then handed to its results.
class Values {
 public:
  explicit Values(Job& job) : buffers(job.data.size()), job_(job) {
    const std::scoped_lock lock(FutureBuffer::moving);
    for (size_t s = 0; s < buffers.size(); ++s) {
      const FutureRef& input = job.data[s];
      if (!input) continue;
      // A program overwrites only a buffer with one owner, so the job takes it if it can.
      const bool is_last_reader = runtime::owner_count(input) == 1 || input == job.results[s];
      buffers[s] = is_last_reader ? std::move(input->buffer) : input->buffer;
    }
  }
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;

  ~Values() {
    const std::scoped_lock lock(FutureBuffer::moving);
    for (size_t s = 0; s < buffers.size(); ++s) {
      FutureBuffer* input = job_.data[s].get();
      if (job_.wanted[s]) {
        FutureBuffer& result = *job_.results[s];
        if (!buffers[s]) result.failure = input && input->failure ? input->failure : job_.failure;
        std::swap(result.buffer, buffers[s]);
      } else if (input != nullptr && !job_.tape->slots()[s].written && buffers[s] &&
                 !buffers[s]->is_on_host()) {
        // The program moved this input to its accelerator, where the next one will want it too.
        std::swap(input->buffer, buffers[s]);
      }
    }
  }

  // Later jobs are to find this input in the form that the program has just given it.
  void publish(int s) {
    if (!job_.data[s] || job_.tape->slots()[s].written) return;
    BufferRef freed_after_unlocking = buffers[s];
    const std::scoped_lock lock(FutureBuffer::moving);
    std::swap(job_.data[s]->buffer, freed_after_unlocking);
  }

  bool is_lost_input(size_t s) const { return job_.tape->slots()[s].is_input && !buffers[s]; }

  bool has_all_inputs() const {
    for (size_t s = 0; s < buffers.size(); ++s) {
      if (is_lost_input(s)) return false;
    }
    return true;
  }

  // An older storage that missed a write is as eager would have left it. A later one is not what
  // the user's code computed, and eager has no value for it either.
  void lose_later_storages(const Outcome& outcome) {
    for (size_t s = 0; s < buffers.size(); ++s) {
      if (job_.wanted[s] && outcome.missed_a_write[s] &&
          job_.results[s]->storage >= job_.failure->first_later_storage) {
        buffers[s].reset();
      }
    }
  }

  std::vector<BufferRef> buffers;

 private:
  Job& job_;
};

// The first slot that the entry reads and that is `lost`, if there is one.
std::optional<int> lost_operand(const Tape& tape, const Entry& entry,
                                const std::vector<bool>& lost) {
  const auto slots = tape.operands(entry);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (lost[slots[i]] && !entry.signature->operands[i].overwrites(tape.slots()[slots[i]].bytes))
      return slots[i];
  }
  return {};
}

// The first op that reads a lost input. That happens when another thread's job, which was to
// compute the input, failed after this tape had recorded the op.
struct LostUse {
  size_t entry = SIZE_MAX;
  const Failure* failure = nullptr;
};

LostUse first_lost_use(const Job& job) {
  const Tape& tape = *job.tape;
  std::vector<bool> lost;
  for (const FutureRef& input : job.data) lost.push_back(input && input->failure);
  for (size_t e = 0; e < tape.entries().size(); ++e) {
    const Entry& entry = tape.entries()[e];
    if (const auto slot = lost_operand(tape, entry, lost))
      return {e, job.data[*slot]->failure.get()};
    for (int slot : tape.outputs(entry)) lost[slot] = false;
  }
  return {};
}

struct Losses {
  std::vector<bool> omitted;  // by entry
  std::vector<bool> lost;     // by slot, at the end of the tape
};

// An op is omitted if it reads a lost value, or shares an optimizer's step with one that does. What
// it was to write is lost in turn, except that a storage older than the failure keeps its value.
Losses spread_losses(const Job& job, const Values& values) {
  const Tape& tape = *job.tape;
  std::vector<bool> omitted(tape.entries().size());
  std::vector<bool> lost;
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    lost.clear();
    for (size_t s = 0; s < tape.slots().size(); ++s) lost.push_back(values.is_lost_input(s));
    for (size_t e = 0; e < omitted.size(); ++e) {
      const Entry& entry = tape.entries()[e];
      if (lost_operand(tape, entry, lost)) omitted[e] = true;
      for (int s : tape.outputs(entry)) {
        const bool is_older = job.wanted[s] && values.buffers[s] && !lost[s] &&
                              job.results[s]->storage < job.failure->first_later_storage;
        lost[s] = omitted[e] && !is_older;
      }
    }
    for (const auto& update : tape.updates) {
      const auto first = omitted.begin() + static_cast<ptrdiff_t>(update->first);
      const auto end = omitted.begin() + static_cast<ptrdiff_t>(update->end);
      if (std::find(first, end, true) == end || update->was_skipped.exchange(true)) continue;
      std::fill(first, end, true);
      has_grown = true;
    }
  }
  return {std::move(omitted), std::move(lost)};
}

void skip_updates_from(const Job& job, size_t entry) noexcept {
  for (const auto& update : job.tape->updates) {
    if (entry < update->end) update->was_skipped = true;
  }
}

template <class Raise>
std::exception_ptr exception_of(const Raise& raise) {
  try {
    raise();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

std::string first_line_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    const std::string_view text = known.what();
    return std::string(text.substr(0, text.find('\n')));
  } catch (...) {
    return "an unknown exception";
  }
}

[[noreturn]] void raise_for_step(const std::exception& cause, const std::string& step) {
  const std::string message = concat(cause.what(), " (Raised by ", step, ".)");
  const auto* of_device = dynamic_cast<const runtime::DeviceError*>(&cause);
  if (dynamic_cast<const runtime::OutOfMemory*>(&cause) != nullptr ||
      (of_device != nullptr && of_device->is_out_of_memory))
    runtime::throw_out_of_memory(message);
  throw runtime::DeviceError(message);
}

class Attempt {
 public:
  Attempt(Job& job, Frontend& frontend, const runtime::Monitor& monitor)
      : job_(job),
        frontend_(frontend),
        values_(job),
        journal_(*job.tape),
        op_by_op_{*job.tape, job.runtime_scalars, job.wanted, values_.buffers, monitor, &journal_} {
  }

  void run() {
    if (job_.device_error) return fail_whole_step(*job_.device_error);
    if (!values_.has_all_inputs()) return run_op_by_op(first_lost_use(job_));
    if (!job_.variant) return run_op_by_op({});
    try {
      return run_program();
    } catch (const runtime::DeviceError& error) {
      return fail_whole_step(error);
    } catch (const std::exception& error) {
      if (!values_.has_all_inputs()) return fail_whole_step(error);
      if (journal_.has_device_collectives()) return fail_whole_step(error, find_eagers_error());
      if (!journal_.is_complete()) return fail_whole_step(error);
    }
    // The inputs are whole, so the ops themselves can show what eager would do.
    run_op_by_op({});
  }

  void run_around_losses() {
    Losses losses = spread_losses(job_, values_);
    op_by_op_.omitted = std::move(losses.omitted);
    run_op_by_op({});
    for (size_t s = 0; s < losses.lost.size(); ++s) {
      if (losses.lost[s]) values_.buffers[s].reset();
    }
  }

 private:
  void run_program() {
    std::vector<BufferRef> outputs = job_.variant->executable->run(
        {values_.buffers, job_.runtime_scalars, op_by_op_.monitor, &journal_, job_.device,
         [this](int input) { values_.publish(input); }});
    auto output = outputs.begin();
    for (size_t s = 0; s < values_.buffers.size(); ++s) {
      if (job_.variant->computes[s]) values_.buffers[s] = std::move(*output++);
    }
    job_.ran_compiled = true;
  }

  void run_op_by_op(const LostUse& lost) {
    const Outcome outcome = interpret(op_by_op_, lost.entry);
    if (outcome.error) {
      job_.failed_entry = outcome.stopped_at;
      fail(outcome,
           concat("it was to be computed by or after ", culprit(outcome),
                  ", which failed: ", first_line_of(outcome.error)),
           error_of(outcome));
    } else if (lost.failure != nullptr) {
      fail(outcome, lost.failure->why,
           exception_of([&] { raise_for_lost(*lost.failure, frontend_); }));
    }
  }

  std::string culprit(const Outcome& outcome) const {
    const Entry& entry = job_.tape->entries()[outcome.stopped_at];
    return concat(entry.signature->name(), ", called at ", frontend_.describe(entry.site));
  }

  std::exception_ptr error_of(const Outcome& outcome) const {
    const Signature& signature = *job_.tape->entries()[outcome.stopped_at].signature;
    return exception_of(
        [&] { signature.rethrow(outcome.error, concat("Raised by ", culprit(outcome), '.')); });
  }

  // The collectives cannot be repeated, so a run without them gives wrong values. It is made on
  // copies, and only for its exception. Null if it has none.
  std::exception_ptr find_eagers_error() {
    std::vector<BufferRef> copies = values_.buffers;
    Interpretation trial{*job_.tape, job_.runtime_scalars, job_.wanted, copies, {}, &journal_};
    for (const Entry& entry : job_.tape->entries())
      trial.omitted.push_back(entry.signature->external &&
                              journal_.find(static_cast<int>(trial.omitted.size())) == nullptr);
    const Outcome outcome = interpret(trial);
    return outcome.error ? error_of(outcome) : nullptr;
  }

  // For a failure after which no op can be rerun. It raises `eagers`, if there is such an error.
  void fail_whole_step(const std::exception& error, const std::exception_ptr& eagers = nullptr) {
    const std::string step =
        "the step that ends at " + frontend_.describe(job_.tape->entries().back().site);
    // None of its updates are made, and all that had a value keeps it.
    job_.first_later_storage = LazyStorage::next_serial();
    fail(interpret(op_by_op_, 0), concat(step, " was to compute it, and failed: ", error.what()),
         eagers ? eagers : exception_of([&] { raise_for_step(error, step); }));
  }

  void fail(const Outcome& outcome, std::string why, std::exception_ptr error) {
    ++Job::failures;
    const Entry& entry = job_.tape->entries()[outcome.stopped_at];
    job_.error = std::make_shared<const std::exception_ptr>(std::move(error));
    auto failure = std::make_shared<Failure>();
    failure->why = std::move(why);
    failure->first_later_storage = job_.first_later_storage.value_or(entry.first_later_storage);
    failure->error = job_.error;
    job_.failure = std::move(failure);
    values_.lose_later_storages(outcome);
    skip_updates_from(job_, outcome.stopped_at);
  }

  Job& job_;
  Frontend& frontend_;
  Values values_;
  Journal journal_;
  Interpretation op_by_op_;
};

}  // namespace

void perform(Job& job, Frontend& frontend, const runtime::Monitor& monitor) {
  Attempt(job, frontend, monitor).run();
}

void abandon(Job& job, FailureRef failure) {
  ++Job::failures;
  job.failure = std::move(failure);
  Values values(job);
  values.lose_later_storages(
      interpret({*job.tape, job.runtime_scalars, job.wanted, values.buffers}, 0));
  skip_updates_from(job, 0);
}

bool has_a_lost_input(const Job& job) {
  for (size_t s = 0; s < job.data.size(); ++s) {
    if (job.tape->slots()[s].is_input && (!job.data[s] || !job.data[s]->value())) return true;
  }
  return false;
}

void perform_around(Job& job, FailureRef failure, Frontend& frontend) {
  ++Job::failures;
  job.failure = std::move(failure);
  Attempt(job, frontend, {}).run_around_losses();
}

void give_up(Job& job) noexcept {
  ++Job::failures;
  job.error = kOutOfMemory;
  job.failure = kLostToMemory;
  skip_updates_from(job, 0);
  for (size_t s = 0; s < job.results.size(); ++s) {
    FutureBuffer* result = job.results[s].get();
    if (result == nullptr || result->buffer || result->failure) continue;
    if (job.data[s]) result->buffer = job.data[s]->value();
    if (!result->buffer) result->failure = kLostToMemory;
  }
}

void raise_for_lost(const Failure& failure, Frontend& frontend) {
  failure.was_raised = true;
  Recording::note_error();
  if (const auto error = failure.error.lock()) frontend.rethrow(*error);
  throw std::runtime_error("This tensor has no value: " + failure.why);
}

}  // namespace tarry::trace
