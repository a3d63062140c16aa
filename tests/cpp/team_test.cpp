#include "cpu/support/team.h"

#include <gtest/gtest.h>

#include <latch>
#include <mutex>
#include <set>

#include "cpu/support/parallel.h"
#include "threads.h"

namespace tarry::cpu {
namespace {

TEST(ExecutorTeam, StartsOnceAndRunsEveryTaskOfEveryLoop) {
  const TestThreads threads(16);
  std::vector<int> done(100);
  with_team(threads, [&] {
    for (int loop = 0; loop < 200; ++loop)
      run_tasks(threads, 1 + loop % 16, std::ssize(done), [&](int64_t i) { ++done[i]; });
  });
  EXPECT_EQ(done, std::vector(100, 200));
  EXPECT_EQ(threads.starts, 1);
}

TEST(ExecutorTeam, CallsOnlyTheMembersThatALoopCanUse) {
  const TestThreads threads(16);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  with_team(threads, [&] {
    for (int loop = 0; loop < 5; ++loop) {
      // By now the workers are asleep.
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
      std::latch all_came(3);
      run_team(threads, 16, 3, [&](Tasks&) {
        all_came.arrive_and_wait();
        const std::scoped_lock lock(mutex);
        seen.insert(std::this_thread::get_id());
      });
    }
  });
  EXPECT_EQ(seen.size(), 3);
}

TEST(ExecutorTeam, RethrowsAWorkersErrorAndGoesOn) {
  const TestThreads threads(2);
  with_team(threads, [&] {
    std::latch both_came(2);
    const auto fail = [&](int member) {
      both_came.arrive_and_wait();
      if (member == 1) throw std::bad_alloc();
    };
    EXPECT_THROW(call_members(threads, 2, fail), std::bad_alloc);
    EXPECT_NO_THROW(call_members(threads, 2, [](int) {}));
  });
}

TEST(ExecutorTeam, IsNotStartedWhileOtherProgramsHaveTheCores) {
  const int cpus = std::max<int>(static_cast<int>(std::thread::hardware_concurrency()), 2);
  const TestThreads threads(cpus);
  const BusyThread this_program;
  std::latch started(cpus);
  std::latch finished(1);
  std::vector<std::jthread> others;
  for (int i = 0; i < cpus; ++i) {
    others.emplace_back([&] {
      const BusyThread busy;
      started.count_down();
      finished.wait();
    });
  }
  started.wait();
  int done = 0;
  run_tasks(threads, cpus, 100, [&](int64_t) { ++done; });
  finished.count_down();
  others.clear();
  EXPECT_EQ(done, 100);
  EXPECT_EQ(threads.starts, 0);
  EXPECT_EQ(available_members(threads), cpus);
}

TEST(Team, ProgramsDivideTheCores) {
  EXPECT_EQ(share_of(64, 1, 2), 64);
  EXPECT_EQ(share_of(64, 4, 64), 16);
  EXPECT_EQ(share_of(8, 4, 64), 8);
  EXPECT_EQ(share_of(64, 100, 64), 1);
}

TEST(Team, SplitsFollowTheRatioOfThreadsToJobs) {
  EXPECT_EQ(splits_per_job(1, 64), 64);
  EXPECT_EQ(splits_per_job(12, 64), 5);
  EXPECT_EQ(splits_per_job(96, 64), 2);
  EXPECT_EQ(splits_per_job(1000, 64), 1);
  EXPECT_EQ(splits_per_job(3, 2), 2);
}

}  // namespace
}  // namespace tarry::cpu
