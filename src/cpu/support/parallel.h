// Shares loops among threads. Results never depend on which thread ran which part.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "cpu/support/host.h"
#include "cpu/support/kernel_abi.h"

namespace tarry::cpu {

// Into how many tasks it pays to divide this many vector instructions.
int64_t task_count(const Threads& threads, int64_t work);

// The numbers below some count, for a team to take. A member starts on its own share, so that
// consecutive kernels find their data in its cache, and then helps the others.
class Tasks {
 public:
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };

  Tasks(std::span<Share> shares, int64_t count, int64_t self)
      : shares_(shares), count_(count), self_(self) {}

  // Gives -1 when none is left.
  int64_t next();

 private:
  std::span<Share> shares_;
  int64_t count_;
  int64_t self_;
  int64_t turn_ = 0;
};

// Calls `member` on each thread, or on the calling one alone if `team` is 1.
void run_team(const Threads& threads, int64_t team, int64_t count,
              const std::function<void(Tasks&)>& member);

// How many threads it pays to wake for this many vector instructions.
int64_t team_for(const Threads& threads, int64_t work);

// How many tasks should share each of `count` equal jobs, so that a team has even loads.
inline int64_t shares(int64_t count, int64_t team) {
  return count % team == 0 || count >= 4 * team ? 1 : team;
}

template <class Task>
void run_tasks(const Threads& threads, int64_t team, int64_t count, const Task& task) {
  if (count == 1) return task(0);
  run_team(threads, team, count, [&task](Tasks& tasks) {
    for (int64_t i = tasks.next(); i >= 0; i = tasks.next()) task(i);
  });
}

// Runs `part(start, end)` on ranges that cover `count` items, each costing about `work_per_item`
// vector instructions.
void run_ranges(const Threads& threads, int64_t count, double work_per_item,
                const std::function<void(int64_t, int64_t)>& part);

struct Grid {
  ir::Dims extents;
  int row_axes = 0;
  int vector_axis = 0;
  int lanes = 1;
  int64_t work = 0;
};

void run_kernel(const Threads& threads, KernelFunction function, const Grid& grid,
                const int64_t* arguments);

// Runs a range of the outermost axis, on the calling thread. The first `head` elements along the
// vectorised axis, which must then be a later row axis, are run apart.
void run_rows(KernelFunction function, const Grid& grid, const int64_t* arguments, int64_t start,
              int64_t end, int64_t head);

}  // namespace tarry::cpu
