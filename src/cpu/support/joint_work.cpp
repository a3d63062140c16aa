#include "cpu/support/joint_work.h"

#include <utility>

#include "cpu/support/parallel.h"

namespace tarry::cpu {

// The tasks are numbered through all the pieces.
void JointWork::finish(const Threads& threads) {
  if (pieces_.empty()) return;
  int64_t count = 0;
  int64_t work = 0;
  for (const auto& piece : pieces_) {
    count += piece->tasks;
    work += piece->work;
  }
  run_team(threads, team_for(threads, work), count, [this](Tasks& tasks) {
    for (int64_t task = tasks.next(); task >= 0;) {
      auto piece = pieces_.begin();
      int64_t first = 0;
      while (task >= first + (*piece)->tasks) first += (*piece++)->tasks;
      bool has_started = false;
      const auto next = [&]() -> int64_t {
        if (std::exchange(has_started, true)) task = tasks.next();
        return task >= first && task < first + (*piece)->tasks ? task - first : -1;
      };
      (*piece)->run(std::cref(next));
    }
  });
  pieces_.clear();
}

}  // namespace tarry::cpu
