#include "cpu/support/team.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <utility>

#include "cpu/support/spin.h"
#include "runtime/headroom.h"
#include "runtime/topology.h"

namespace tarry::cpu {
namespace {

using runtime::Topology;

std::atomic<int> running_programs = 0;
thread_local int busy_scopes = 0;

// A child process has only the thread that forked.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { running_programs = busy_scopes > 0 ? 1 : 0; });

// A team that runs alone has the size that the user chose. Teams together use hyper-threads only
// as far as one of them would.
int share_for(int size) {
  const Topology& machine = Topology::of_this_process();
  return share_of(size, running_programs, std::clamp(size, machine.cores(), machine.cpus()));
}

class Team {
 public:
  static inline thread_local Team* started = nullptr;

  // OpenMP ends the process if it cannot start a thread.
  bool try_resize(int size) {
    const int more = size - std::max(static_cast<int>(slots_.size()), 1);
    if (more > 0 && !runtime::has_headroom(more * kBytesPerThread)) return false;
    if (more != 0) slots_ = std::vector<Slot>(size);
    return true;
  }

  void run(const Threads& threads, const std::function<void()>& body) {
    sort_workers();
    std::exception_ptr error;
    threads.run([&](int thread) {
      if (thread > 0) return serve(slots_[thread]);
      started = this;
      error = attempt(body);
      started = nullptr;
      post(static_cast<int>(slots_.size()), kDismissed);
    });
    if (error) std::rethrow_exception(error);
  }

  void call(int members, const std::function<void(int)>& work) {
    if (is_in_loop_) return work(0);  // a loop within a loop
    members = std::min(members, static_cast<int>(slots_.size()));
    is_in_loop_ = true;
    const bool is_covered = runtime::HeadroomClaim::covers_this_thread();
    for (int member = 1; member < members; ++member) {
      slots_[order_[member]].work = &work;
      slots_[order_[member]].is_covered = is_covered;
    }
    post(members, kCalled);
    std::exception_ptr error = attempt([&] { work(0); });
    for (int member = 1; member < members; ++member) {
      Slot& slot = slots_[order_[member]];
      State called = kCalled;
      if (slot.state == kCalled) slot.state.compare_exchange_strong(called, kIdle);
      spin_until([&] { return slot.state == kIdle; }, std::numeric_limits<double>::infinity());
      if (slot.error) error = std::exchange(slot.error, {});
    }
    is_in_loop_ = false;
    if (error) std::rethrow_exception(error);
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a futex waits on an int
  enum State : int { kIdle, kCalled, kWorking, kDismissed };

  // On a cache line of its own.
  struct alignas(64) Slot {
    std::atomic<State> state = kIdle;
    std::atomic<bool> is_asleep = false;
    bool is_covered = false;  // by the caller's claim to headroom
    const std::function<void(int)>* work = nullptr;
    int member = 0;
    int cpu = -1;  // where the thread last was
    std::exception_ptr error;
  };

  template <class Body>
  static std::exception_ptr attempt(const Body& body) {
    try {
      body();
      return {};
    } catch (...) {
      return std::current_exception();
    }
  }

  // Neighbouring members take neighbouring tasks, and steal from each other first.
  void sort_workers() {
    slots_[0].cpu = sched_getcpu();
    if (!std::ranges::equal(slots_, cpus_, {}, &Slot::cpu)) {
      std::vector<int> cpus;
      for (const Slot& slot : slots_) cpus.push_back(slot.cpu);
      order_ = Topology::of_this_process().order(cpus);
      cpus_ = std::move(cpus);
    }
    for (int member = 0; member < std::ssize(slots_); ++member) {
      slots_[order_[member]].member = member;
      slots_[order_[member]].state.store(kIdle, std::memory_order_relaxed);
    }
  }

  // One fence for all the slots lets their cache lines be fetched together.
  void post(int members, State state) {
    for (int i = 1; i < members; ++i)
      slots_[order_[i]].state.store(state, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int i = 1; i < members; ++i) {
      if (slots_[order_[i]].is_asleep) slots_[order_[i]].state.notify_one();
    }
  }

  void serve(Slot& slot) {
    const int size = static_cast<int>(slots_.size());
    for (State state = kIdle; state != kDismissed;) {
      slot.cpu = sched_getcpu();
      const bool has_core =
          slot.member < std::min(share_for(size), Topology::of_this_process().cpus());
      if (!spin_until([&] { return slot.state != kIdle; }, has_core ? kYieldTime : 0)) {
        slot.is_asleep = true;
        slot.state.wait(kIdle);
        slot.is_asleep = false;
      }
      state = kCalled;
      if (!slot.state.compare_exchange_strong(state, kWorking)) continue;
      slot.error = attempt([&] {
        const runtime::HeadroomClaim::Helper helper(slot.is_covered);
        (*slot.work)(slot.member);
      });
      slot.state.store(kIdle, std::memory_order_release);
    }
  }

  std::vector<Slot> slots_;  // by thread
  std::vector<int> cpus_;    // where the threads were when they were last sorted
  std::vector<int> order_;   // by member: its thread
  bool is_in_loop_ = false;
};

thread_local Team own_team;

}  // namespace

BusyThread::BusyThread() {
  if (busy_scopes++ == 0) ++running_programs;
}

BusyThread::~BusyThread() {
  if (--busy_scopes == 0) --running_programs;
}

int available_members(const Threads& threads) { return share_for(threads.count()); }

void with_team(const Threads& threads, const std::function<void()>& body) {
  const bool starts = Team::started == nullptr && available_members(threads) > 1 &&
                      own_team.try_resize(threads.count());
  starts ? own_team.run(threads, body) : body();
}

void call_members(const Threads& threads, int members, const std::function<void(int)>& work) {
  if (Team::started != nullptr) return Team::started->call(members, work);
  if (!own_team.try_resize(threads.count())) return work(0);
  // For one loop, the start of the team is the call.
  const auto join = [&, is_covered = runtime::HeadroomClaim::covers_this_thread()](int member) {
    const runtime::HeadroomClaim::Helper helper(is_covered);
    if (member < members) work(member);
  };
  threads.run(std::cref(join));
}

}  // namespace tarry::cpu
