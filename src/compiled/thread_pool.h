// The engine's threads, where there is no PyTorch to lend its own.
#pragma once

#include <mutex>

#include "cpu/support/host.h"

namespace tarry::compiled {

// Each thread that is in `run` has workers of its own. They are kept for the next call.
class ThreadPool final : public cpu::Threads {
 public:
  explicit ThreadPool(int count);
  ~ThreadPool() override;

  int count() const override { return count_; }
  void run(const std::function<void(int)>& work) const override;

 private:
  class Workers;

  std::unique_ptr<Workers> take() const;

  int count_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Workers>> idle_;
};

}  // namespace tarry::compiled
