#include "cpu/support/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "cpu/support/blocks.h"
#include "cpu/support/team.h"
#include "runtime/metrics.h"

namespace tarry::cpu {
namespace {

// Enough for stealing to even out threads that run at different speeds.
constexpr int64_t kTasksPerThread = 8;
// Every axis has an extent of at least 2, and their product fits 63 bits.
constexpr size_t kMaxAxes = 64;

// In elements. Rows whose stride is a power of two share a few sets of the cache, and this many
// fit.
constexpr int64_t kStripWidth = 32;

// See kernel_abi.h.
void* scratch() {
  struct alignas(64) Scratch {
    std::array<std::byte, kScratchSlots * kScratchSlotBytes> bytes;
  };
  thread_local const auto memory = std::make_unique_for_overwrite<Scratch>();
  return memory.get();
}

void profile_members(std::span<Tasks::Range> ranges, int64_t count,
                     const std::function<void(Tasks&)>& member) {
  TeamProfile& profile = *TeamProfile::active;
  const int64_t team = std::ssize(ranges);
  Workspace::Stack& stack = Workspace::of_this_thread();
  double slowest = 0;
  int64_t scratch = 0;
  for (int64_t number = 0; number < team; ++number) {
    Tasks tasks(ranges, count, number, false);
    const int64_t held = stack.peak = stack.held;
    const runtime::Stopwatch stopwatch;
    member(tasks);
    const double time = stopwatch.nanoseconds();
    slowest = std::max(slowest, time);
    profile.total_time += time;
    profile.mean_time += time / static_cast<double>(team);
    scratch += stack.peak - held;
  }
  ++profile.loops;
  profile.tasks += count;
  profile.wake_ups += team - 1;
  profile.critical_time += slowest;
  profile.scratch_bytes = std::max(profile.scratch_bytes, scratch + stack.held);
}

}  // namespace

int64_t task_count(const Threads& threads, int64_t work) {
  const int64_t count = work < 2 * kWorkPerTask ? 1 : threads.count();
  if (count == 1) return 1;
  const int64_t tasks = std::min(work / kWorkPerTask, count * kTasksPerThread);
  return tasks < count ? tasks : tasks / count * count;
}

int64_t team_for(const Threads& threads, int64_t work) {
  return std::min<int64_t>(task_count(threads, work), threads.count());
}

// The fewest splits with which the members are busy for nine tenths of the time.
int64_t splits_per_job(int64_t jobs, int64_t team) {
  int64_t splits = std::max<int64_t>(team / jobs, 1);
  while (10 * jobs * splits < 9 * round_up(jobs * splits, team)) ++splits;
  return splits;
}

int64_t Tasks::next() {
  const int64_t team = std::ssize(ranges_);
  for (; ranges_left_ > 0; --ranges_left_, owner_ = (owner_ + 1) % team) {
    const int64_t start = count_ * owner_ / team;
    const int64_t size = count_ * (owner_ + 1) / team - start;
    std::atomic<int64_t>& taken = ranges_[owner_].taken;
    // Looking first leaves the line of an empty range shared among the caches.
    if (taken.load(std::memory_order_relaxed) >= size) continue;
    if (const int64_t i = taken++; i < size) return start + i;
  }
  return -1;
}

void run_team(const Threads& threads, int64_t team, int64_t count,
              const std::function<void(Tasks&)>& member) {
  team = std::min(team, count);
  if (team > 1) team = std::min<int64_t>(team, available_members(threads));
  if (team <= 1) {
    Tasks::Range all;
    Tasks tasks({&all, 1}, count, 0);
    return member(tasks);
  }
  std::vector<Tasks::Range> ranges(team);
  if (TeamProfile::active != nullptr) return profile_members(ranges, count, member);
  const auto join = [&](int number) {
    Tasks tasks(ranges, count, number);
    member(tasks);
  };
  call_members(threads, static_cast<int>(team), std::cref(join));
}

void run_ranges(const Threads& threads, int64_t count, double work_per_item,
                const std::function<void(int64_t, int64_t)>& part) {
  const auto work = static_cast<int64_t>(static_cast<double>(count) * work_per_item);
  const int64_t tasks = std::clamp<int64_t>(count, 1, task_count(threads, work));
  run_tasks(threads, tasks, tasks,
            [&](int64_t i) { part(count * i / tasks, count * (i + 1) / tasks); });
}

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, int64_t bytes) {
  constexpr double kWorkPerByte = 0.1;
  run_ranges(threads, bytes, kWorkPerByte,
             [&](int64_t start, int64_t end) { std::copy(from + start, from + end, to + start); });
}

// The `cut` axis is the outermost at which there are enough tasks. A task takes one index of each
// axis before it, a piece of it, and the whole of each axis after it.
void run_kernel(const Threads& threads, KernelFunction function, const Grid& grid,
                const int64_t* arguments) {
  const int64_t wanted = task_count(threads, grid.work);
  const auto unit_of = [&](int axis) { return axis == grid.vector_axis ? grid.lanes : 1; };
  const auto units_of = [&](int axis) {
    return (grid.extents[axis] + unit_of(axis) - 1) / unit_of(axis);
  };
  int cut = 0;
  int64_t outer = 1;
  while (cut + 1 < grid.row_axes && outer * units_of(cut) < wanted) outer *= grid.extents[cut++];
  const int64_t units = units_of(cut);
  const int64_t pieces = std::min(units, (wanted + outer - 1) / outer);

  const auto run_task = [&](int64_t task) {
    std::array<int64_t, 2 * kMaxAxes> bounds;
    const int64_t piece = task % pieces;
    task /= pieces;
    for (size_t axis = grid.extents.size(); axis-- > 0;) {
      int64_t start = 0;
      int64_t end = grid.extents[axis];
      if (std::cmp_equal(axis, cut)) {
        start = units * piece / pieces * unit_of(cut);
        end = std::min(end, units * (piece + 1) / pieces * unit_of(cut));
      } else if (std::cmp_less(axis, cut)) {
        start = task % end;
        task /= end;
        end = start + 1;
      }
      bounds[2 * axis] = start;
      bounds[2 * axis + 1] = end;
    }
    if (!grid.transposes) return function(arguments, bounds.data(), scratch());
    int64_t* const strip = &bounds[size_t{2} * grid.vector_axis];
    for (const int64_t end = strip[1]; strip[0] < end; strip[0] = strip[1]) {
      strip[1] = std::min(strip[0] + kStripWidth, end);
      function(arguments, bounds.data(), scratch());
    }
  };
  run_tasks(threads, wanted, outer * pieces, run_task);
}

void run_rows(KernelFunction function, const Grid& grid, const int64_t* arguments, int64_t start,
              int64_t end, int64_t peeled) {
  std::array<int64_t, 2 * kMaxAxes> bounds{start, end};
  for (size_t axis = 1; axis < grid.extents.size(); ++axis)
    bounds[2 * axis + 1] = grid.extents[axis];
  const size_t along = size_t{2} * grid.vector_axis;
  bounds[along] += peeled;
  function(arguments, bounds.data(), scratch());
  if (peeled == 0) return;
  bounds[along] = 0;
  bounds[along + 1] = peeled;
  function(arguments, bounds.data(), scratch());
}

}  // namespace tarry::cpu
