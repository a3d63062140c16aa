// Decides whether a step wakes its team of threads.
//
// Every thread that runs programs has a team of its own, so a server's threads can together ask for
// many more cores than there are. A team ends at a barrier, where all wait for any member that has
// no core. So while other programs occupy the cores, a step runs all its tasks on its own thread.
// The tasks are the same either way, and so are the results.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/support/host.h"

namespace tarry::cpu {

// What a thread may allocate when it first runs tasks: the usual 8 MiB of stack, its kernel scratch
// and its Workspace.
inline constexpr int64_t kBytesPerThread = int64_t{16} << 20;

// Counts the calling thread as occupying a core, for a scope. Scopes may nest.
class BusyThread {
 public:
  BusyThread();
  BusyThread(const BusyThread&) = delete;
  BusyThread& operator=(const BusyThread&) = delete;
  ~BusyThread();
};

// Calls `work` on every member of the team. Returns false, having called nothing, if the cores are
// occupied or there is no memory to start the threads.
bool try_run_on_team(const Threads& threads, const std::function<void(int)>& work);

}  // namespace tarry::cpu
