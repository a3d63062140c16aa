// Divides loops into tasks, and shares those among a team of threads. Results never depend on
// which thread ran which task. Work is estimated in vector instructions throughout.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "cpu/support/host.h"
#include "cpu/support/kernel_abi.h"

namespace tarry::cpu {

// A few microseconds, which is what calling and joining threads costs.
inline constexpr int64_t kWorkPerTask = 12'000;

// Into how many tasks it pays to divide this much work.
int64_t task_count(const Threads& threads, int64_t work);

// How many threads it pays to use for this much work.
int64_t team_for(const Threads& threads, int64_t work);

// Into how many tasks to split each of `jobs` equal jobs, so that a team has even loads.
int64_t splits_per_job(int64_t jobs, int64_t team);

// One team member's source of task numbers, with work stealing. Each member owns a range of the
// numbers and starts there, so that consecutive kernels find their data in its cache. Then it takes
// what is left of the others' ranges.
class Tasks {
 public:
  // On a cache line of its own.
  struct alignas(64) Range {
    std::atomic<int64_t> taken{0};
  };

  Tasks(std::span<Range> ranges, int64_t count, int64_t member, bool steals = true)
      : ranges_(ranges),
        count_(count),
        owner_(member),
        ranges_left_(steals ? std::ssize(ranges) : 1) {}

  // Returns -1 when none is left.
  int64_t next();

 private:
  std::span<Range> ranges_;
  int64_t count_;
  int64_t owner_;  // of the range that it takes from
  int64_t ranges_left_;
};

// While a thread has one, it runs the members of its parallel loops in turn, and times each. That
// shows how a team larger than the machine would be loaded. Times are in nanoseconds.
struct TeamProfile {
  static inline thread_local TeamProfile* active = nullptr;

  int64_t loops = 0;
  int64_t tasks = 0;
  int64_t wake_ups = 0;
  double total_time = 0;      // of all the members
  double critical_time = 0;   // of each loop's slowest member
  double mean_time = 0;       // of each loop's members
  int64_t scratch_bytes = 0;  // the most that the Workspaces of one loop's members held
};

// Calls `member` on up to `team` threads, to take tasks until all `count` are done.
void run_team(const Threads& threads, int64_t team, int64_t count,
              const std::function<void(Tasks&)>& member);

// Calls `task(i)` for each i below `count`.
template <class Task>
void run_tasks(const Threads& threads, int64_t team, int64_t count, const Task& task) {
  if (count == 1) return task(0);
  run_team(threads, team, count, [&task](Tasks& tasks) {
    for (int64_t i = tasks.next(); i >= 0; i = tasks.next()) task(i);
  });
}

// Calls `part(start, end)` on ranges that together cover `count` items.
void run_ranges(const Threads& threads, int64_t count, double work_per_item,
                const std::function<void(int64_t, int64_t)>& part);

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, int64_t bytes);

// The iterations of a kernel. Only the first `row_axes` axes may be divided among tasks.
struct Grid {
  ir::Dims extents;
  int row_axes = 0;
  int vector_axis = 0;
  int lanes = 1;
  int64_t work = 0;
  // Whether some array is crossed by the vectors, and so is best taken in narrow strips, whose
  // cache lines are still there for the next row.
  bool transposes = false;
};

void run_kernel(const Threads& threads, KernelFunction function, const Grid& grid,
                const int64_t* arguments);

// Runs a range of the outermost axis on the calling thread. The first `peeled` elements of the
// vectorised axis get a call of their own, so that the rest start aligned. Unless `peeled` is 0,
// that axis must be a row axis other than the outermost.
void run_rows(KernelFunction function, const Grid& grid, const int64_t* arguments, int64_t start,
              int64_t end, int64_t peeled);

}  // namespace tarry::cpu
