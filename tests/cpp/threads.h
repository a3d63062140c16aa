#pragma once

#include <atomic>
#include <thread>

#include "cpu/support/host.h"

namespace tarry::cpu {

// Starts a thread for each worker, every time.
class TestThreads final : public Threads {
 public:
  explicit TestThreads(int count) : count_(count) {}

  int count() const override { return count_; }
  void run(const std::function<void(int)>& work) const override {
    ++starts;
    std::vector<std::jthread> workers;
    for (int i = 1; i < count_; ++i) workers.emplace_back(work, i);
    work(0);
  }

  mutable std::atomic<int> starts = 0;

 private:
  int count_;
};

}  // namespace tarry::cpu
