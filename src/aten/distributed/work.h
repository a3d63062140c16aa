// What torch.distributed gives the caller of a collective or a transfer, to wait on or to poll.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <future>
#include <thread>

#include "aten/distributed/collective.h"

namespace tarry::aten {

using WorkRef = c10::intrusive_ptr<c10d::Work>;

// What is recorded later runs later, so waiting for recorded work need not block, as on a CUDA
// stream. Only polling and a timeout ask whether the other ranks have really done their part. A
// thread of its own then waits for them, so a caller that has given up can still wait again.
class Work final : public c10d::Work {
 public:
  struct Steps {
    // Blocks until the other ranks have done their part. Is called at most once, on any thread.
    std::function<void()> await;
    // Makes the result usable. Is empty if it is so already.
    std::function<void()> end;
    bool is_recorded = true;  // otherwise `end` has to come after `await`
    WorkRef receive;          // Gloo's own work, if that knows the sender
  };

  static WorkRef of(Tensors result, Steps steps) {
    return c10::make_intrusive<Work>(std::move(result), std::move(steps));
  }
  static WorkRef of_collective(Tensors result) {
    return of(std::move(result), {finish_collectives});
  }

  Work(Tensors result, Steps steps) : result_(std::move(result)), steps_(std::move(steps)) {}

  // A failure completes it too, and `wait` then raises.
  bool isCompleted() override {
    if (!steps_.end) return true;
    if (!arrives_within(std::chrono::milliseconds(0))) return false;
    try {
      wait(kNoTimeout);
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex_);
      exception_ = std::current_exception();
    }
    return true;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
    TORCH_CHECK(timeout == kNoTimeout || arrives_within(timeout), "Timed out waiting ",
                timeout.count(), "ms for the other ranks");
    if (arrival_.valid() && (!steps_.is_recorded || arrives_within({}))) {
      arrival_.get();
    } else if (!steps_.is_recorded) {
      Task task = take_await();
      task();
      arrival_.get();
    }
    if (timeout != kNoTimeout && steps_.is_recorded) raise_failed_collective();
    if (steps_.end) std::exchange(steps_.end, nullptr)();
    return true;
  }

  Tensors result() override { return result_; }

  int sourceRank() const override {
    return steps_.receive ? steps_.receive->sourceRank() : c10d::Work::sourceRank();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result_);
    return future;
  }

 private:
  using Task = std::packaged_task<void()>;

  Task take_await() {
    Task task(std::move(steps_.await));
    arrival_ = task.get_future();
    return task;
  }

  bool arrives_within(std::chrono::milliseconds time) {
    if (!arrival_.valid()) std::thread(take_await()).detach();
    return arrival_.wait_for(time) == std::future_status::ready;
  }

  Tensors result_;
  Steps steps_;
  std::shared_future<void> arrival_;  // the outcome of `await`, once that has been started
};

}  // namespace tarry::aten
