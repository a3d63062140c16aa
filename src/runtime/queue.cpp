#include "runtime/queue.h"

#include <utility>

namespace tarry::runtime {
namespace {

thread_local bool serving = false;

}  // namespace

Queue::~Queue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

Queue::Ticket Queue::push(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  tasks_.push_back(std::move(task));
  changed_.notify_all();
  return ++pushed_;
}

bool Queue::wait_for(Ticket ticket, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return is_done(ticket); });
}

bool Queue::is_calling() { return serving; }

void Queue::serve() {
  serving = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    // What the task holds is let go before anybody learns that it is done.
    std::exchange(task, nullptr)();
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace tarry::runtime
