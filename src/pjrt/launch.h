// One run of an executable, from its start until its devices have finished.
#pragma once

#include <condition_variable>

#include "pjrt/buffer.h"

namespace tarry::pjrt {

class Launch final : public runtime::Launch {
 public:
  // Takes over the events. `flag` says on the device whether all has gone well, here and before,
  // and may be null. It is fetched only if this program itself `can_fail`.
  Launch(const Plugin& plugin, const std::vector<abi::Handle>& events, runtime::BufferRef flag,
         bool can_fail);

  void when_done(std::function<void()> notify) override;
  bool wait() override;
  bool ends_by(std::chrono::steady_clock::time_point deadline);

  const runtime::BufferRef flag;

 private:
  // The plugin's threads share it, and may outlive this object.
  struct State {
    void finish_one(std::optional<runtime::DeviceError> failure);

    std::mutex mutex;
    std::condition_variable finished;
    size_t unfinished = 0;
    std::optional<runtime::DeviceError> error;
    uint8_t ok = 1;
    std::function<void()> notify;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tarry::pjrt
