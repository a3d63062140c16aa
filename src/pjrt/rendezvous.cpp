#include "pjrt/rendezvous.h"

#include <future>
#include <thread>

#include "ir/text.h"

namespace tarry::pjrt {
namespace {

std::mutex& one_at_a_time() {
  static std::mutex mutex;
  return mutex;
}

}  // namespace

Rendezvous::Rendezvous(const Client& client, std::shared_ptr<const LoadedExecutable> executable,
                       std::vector<GroupCalls> groups)
    : client_(client), executable_(std::move(executable)), only_one_(one_at_a_time()) {
  if (groups.empty()) {
    std::vector<std::string> lines = client.checksums().take(client.first_own_device());
    lines.insert(lines.begin(), concat("the sharded program ", executable_->fingerprint));
    groups.push_back({client.everyone(), std::move(lines)});
  }
  first_collective_ = groups[0].collectives[0];
  std::chrono::milliseconds timeout{};
  for (GroupCalls& each : groups) {
    each.group->announce(std::move(each.collectives));
    timeout = std::max(timeout, each.group->timeout.load());
  }
  // Only the first collective can be waited for, since others may need it before they go on.
  for (const GroupCalls& each : groups) each.group->meet(&each == groups.data());
  deadline_ = std::chrono::steady_clock::now() + timeout;
}

// Starting a program blocks too, while NCCL connects or the device's queue is full.
LoadedExecutable::Started Rendezvous::start(LoadedExecutable::Lists arguments, ir::Dims shared,
                                            size_t results, int device) const {
  std::packaged_task<LoadedExecutable::Started()> task(
      [executable = executable_, arguments = std::move(arguments), shared = std::move(shared),
       results, device] { return executable->start(arguments, shared, results, device); });
  std::future<LoadedExecutable::Started> started = task.get_future();
  std::thread(std::move(task)).detach();
  if (started.wait_until(deadline_) != std::future_status::ready) time_out();
  return started.get();
}

void Rendezvous::wait_for(Launch& launch) const {
  if (!launch.ends_by(deadline_)) time_out();
}

void Rendezvous::time_out() const {
  client_.plugin().give_up();
  throw runtime::DeviceError(concat("Timed out at or after ", first_collective_,
                                    ": another rank has died, or runs other collectives"));
}

}  // namespace tarry::pjrt
