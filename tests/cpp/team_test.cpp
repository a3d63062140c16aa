#include "cpu/support/team.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>

#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// As large as the machine, so that two such teams cannot both have cores.
class CountingTeam final : public Threads {
 public:
  int count() const override { return std::max<int>(std::thread::hardware_concurrency(), 2); }
  void run(const std::function<void(int)>& work) const override {
    ++wakings;
    for (int i = 0; i < count(); ++i) work(i);
  }

  mutable std::atomic<int> wakings = 0;
};

int tasks_done(const Threads& team) {
  int done = 0;
  run_tasks(team, team.count(), 100, [&](int64_t) { ++done; });
  return done;
}

TEST(ExecutorTeam, IsWokenOnlyWhileTheCoresAreFree) {
  const CountingTeam team;
  const BusyThread outer;
  EXPECT_EQ(tasks_done(team), 100);
  EXPECT_EQ(team.wakings, 1);
  {
    std::latch started(team.count());
    std::latch finished(1);
    std::vector<std::jthread> others;
    for (int i = 0; i < team.count(); ++i) {
      others.emplace_back([&] {
        const BusyThread busy;
        started.count_down();
        finished.wait();
      });
    }
    started.wait();
    EXPECT_EQ(tasks_done(team), 100);
    EXPECT_EQ(team.wakings, 1);
    finished.count_down();
  }
  EXPECT_EQ(tasks_done(team), 100);
  EXPECT_EQ(team.wakings, 2);
}

}  // namespace
}  // namespace tarry::cpu
