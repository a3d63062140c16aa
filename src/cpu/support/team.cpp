#include "cpu/support/team.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>

#include "runtime/cgroup.h"
#include "runtime/headroom.h"

namespace tarry::cpu {
namespace {

// Members take over each other's tasks, so a team still gains if one in this many has no core.
constexpr int kMembersPerMissingCore = 4;

// Of the whole process: threads that are running programs, and the workers that they have woken.
std::atomic<int> busy_threads = 0;
thread_local int busy_scopes = 0;

// A child process has only the thread that forked.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { busy_threads = busy_scopes > 0 ? 1 : 0; });

int usable_cores() {
  static const int count = [] {
    cpu_set_t cores;
    const int allowed =
        sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
    return std::min(allowed, runtime::Cgroup::of_this_process().cores().value_or(allowed));
  }();
  return count;
}

// Counts a team's workers as busy, for a scope.
class BusyWorkers {
 public:
  explicit BusyWorkers(int team) : team_(team), others_(busy_threads.fetch_add(team - 1) - 1) {}
  BusyWorkers(const BusyWorkers&) = delete;
  BusyWorkers& operator=(const BusyWorkers&) = delete;
  ~BusyWorkers() { busy_threads -= team_ - 1; }

  // A team that runs alone has the size that the user chose, whatever the number of cores.
  bool have_cores() const {
    return others_ == 0 || others_ + team_ - usable_cores() <= team_ / kMembersPerMissingCore;
  }

 private:
  int team_;
  int others_;
};

// OpenMP ends the process if it cannot start a thread.
bool can_start(int team) {
  thread_local int started = 1;
  if (team > started && !runtime::has_headroom((team - started) * kBytesPerThread)) return false;
  started = team;
  return true;
}

}  // namespace

BusyThread::BusyThread() {
  if (busy_scopes++ == 0) ++busy_threads;
}

BusyThread::~BusyThread() {
  if (--busy_scopes == 0) --busy_threads;
}

bool try_run_on_team(const Threads& threads, const std::function<void(int)>& work) {
  const int team = threads.count();
  const BusyThread caller;
  const BusyWorkers workers(team);
  if (!workers.have_cores() || !can_start(team)) return false;
  threads.run([&work, is_covered = runtime::HeadroomClaim::covers_this_thread()](int member) {
    const runtime::HeadroomClaim::Helper helper(is_covered);
    work(member);
  });
  return true;
}

}  // namespace tarry::cpu
