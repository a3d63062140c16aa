// A mutex whose holder may call Python.
#pragma once

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "trace/tape/frontend.h"

namespace tarry::trace {

// Its holder may take the GIL, so a thread that must wait for it first lets go of the GIL. Python
// may run a signal handler or a finalizer on the holder's own thread, which `is_mine` detects.
class Mutex {
 public:
  explicit Mutex(Frontend& frontend) : frontend_(frontend) {}

  void lock() {
    if (is_mine())
      throw std::runtime_error("A finalizer used the xla device in the middle of one of its ops.");
    if (!mutex_.try_lock()) frontend_.while_others_run([this] { mutex_.lock(); });
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }

  void unlock() {
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  bool is_mine() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

 private:
  Frontend& frontend_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace tarry::trace
