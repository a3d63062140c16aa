// A thread that runs tasks in the order that they were given.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tarry::runtime {

class Queue {
 public:
  // Tasks are numbered from 1.
  using Ticket = uint64_t;

  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  // Finishes the tasks first.
  ~Queue();

  // The task must not throw.
  Ticket push(std::function<void()> task);
  Ticket last() const { return pushed_; }
  bool is_done(Ticket ticket) const { return finished_ >= ticket; }
  // Returns whether it is done.
  bool wait_for(Ticket ticket, std::chrono::milliseconds patience);

  // Whether the caller is a task of any queue.
  static bool is_calling();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<Ticket> pushed_ = 0;
  std::atomic<Ticket> finished_ = 0;
  bool closing_ = false;
  std::thread thread_;  // from the first task on
};

}  // namespace tarry::runtime
