#include "runtime/queue.h"

#include <utility>

namespace tarry::runtime {

Queue::~Queue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Queue::push(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    // The task is destroyed without the lock too, since what it holds may need the GIL to die.
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace tarry::runtime
