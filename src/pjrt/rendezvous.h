// One run of a program that needs other processes. No wait for them is without a limit.
#pragma once

#include "pjrt/executable.h"
#include "pjrt/launch.h"

namespace tarry::pjrt {

// A program's collectives in one group, as they are announced.
struct GroupCalls {
  std::shared_ptr<const Group> group;
  std::vector<std::string> collectives;
};

// Everything throws runtime::DeviceError.
class Rendezvous {
 public:
  static bool is_needed(const Client& client, const LoadedExecutable& executable) {
    return executable.replicas > 1 || (executable.partitions > 1 && client.processes() > 1);
  }

  // Returns once the others are about to start too. `groups` are in the order of their first
  // collectives, and are empty for a sharded program.
  Rendezvous(const Client& client, std::shared_ptr<const LoadedExecutable> executable,
             std::vector<GroupCalls> groups = {});

  // After a timeout in one of these two, the plugin is of no more use.
  LoadedExecutable::Started start(LoadedExecutable::Lists arguments, ir::Dims shared,
                                  size_t results, int device) const;
  void wait_for(Launch& launch) const;

 private:
  [[noreturn]] void time_out() const;

  const Client& client_;
  std::shared_ptr<const LoadedExecutable> executable_;
  std::unique_lock<std::mutex> only_one_;
  std::string first_collective_;
  std::chrono::steady_clock::time_point deadline_;
};

}  // namespace tarry::pjrt
