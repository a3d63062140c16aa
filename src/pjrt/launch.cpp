#include "pjrt/launch.h"

#include <utility>

namespace tarry::pjrt {

Launch::Launch(const Plugin& plugin, const std::vector<abi::Handle>& events,
               runtime::BufferRef flag, bool can_fail)
    : flag(std::move(flag)) {
  const auto finish_one = [state = state_](std::optional<runtime::DeviceError> error) {
    state->finish_one(std::move(error));
  };
  state_->unfinished = events.size() + (can_fail ? 1 : 0);
  for (abi::Handle event : events) plugin.when_ready(event, finish_one);
  if (!can_fail) return;
  const abi::Handle source = DeviceBuffer::of(this->flag).shards[0];
  try {
    plugin.when_ready(
        plugin.call(abi::Buffer_ToHostBuffer{.src = source, .dst = &state_->ok, .dst_size = 1})
            .event,
        finish_one);
  } catch (const runtime::DeviceError& error) {
    finish_one(error);
  }
}

void Launch::State::finish_one(std::optional<runtime::DeviceError> failure) {
  std::unique_lock lock(mutex);
  if (!error) error = std::move(failure);
  if (--unfinished > 0) return;
  finished.notify_all();
  const std::function<void()> then = std::exchange(notify, nullptr);
  lock.unlock();
  if (then) then();
}

void Launch::when_done(std::function<void()> notify) {
  std::unique_lock lock(state_->mutex);
  if (state_->unfinished > 0) {
    state_->notify = std::move(notify);
    return;
  }
  lock.unlock();
  notify();
}

bool Launch::ends_by(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(state_->mutex);
  return state_->finished.wait_until(lock, deadline, [&] { return state_->unfinished == 0; });
}

bool Launch::wait() {
  std::unique_lock lock(state_->mutex);
  state_->finished.wait(lock, [&] { return state_->unfinished == 0; });
  if (state_->error) throw runtime::DeviceError(*state_->error);
  return state_->ok != 0;
}

}  // namespace tarry::pjrt
