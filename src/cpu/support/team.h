// A team is a thread that runs programs, and its workers.
//
// OpenMP can only wake a whole team, and then waits for all of it. So a program starts its team
// once for a stretch of steps, and meanwhile each worker waits at a slot of its own. A parallel
// loop calls on just the workers that it can use, and does not wait for one that fails to come.
//
// Programs that run at the same time divide the cores. A loop's tasks are the same however many
// threads take them, and so are its results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "cpu/support/host.h"

namespace tarry::cpu {

// What a thread may allocate when it first runs tasks: the usual 8 MiB of stack, its kernel scratch
// and its Workspace.
inline constexpr int64_t kBytesPerThread = int64_t{16} << 20;

// Counts the calling thread as running a program, for a scope. Scopes may nest.
class BusyThread {
 public:
  BusyThread();
  BusyThread(const BusyThread&) = delete;
  BusyThread& operator=(const BusyThread&) = delete;
  ~BusyThread();
};

// How many threads of a team of `size` have a core, while `programs` run on `cores`.
inline int share_of(int size, int programs, int cores) {
  return programs <= 1 ? size : std::clamp(cores / programs, 1, size);
}

// Calls `body` with the team started, unless it has no cores or no memory to start in. The library
// would find only one thread meanwhile, so `body` should not call it.
void with_team(const Threads& threads, const std::function<void()>& body);

// Calls `work(0)` on this thread, and `work(i)` on a worker for each other i below `members`. A
// call that has not begun by the time `work(0)` returns may be left out. Rethrows what a call
// throws.
void call_members(const Threads& threads, int members, const std::function<void(int)>& work);

// The most members that `call_members` has cores for, just now.
int available_members(const Threads& threads);

}  // namespace tarry::cpu
