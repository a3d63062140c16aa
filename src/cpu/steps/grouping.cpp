#include "cpu/steps/grouping.h"

#include <algorithm>

namespace tarry::cpu {

void move_actions(std::vector<ProgramStep>& steps, size_t from, size_t into,
                  std::vector<Action>& to) {
  std::ranges::move(std::exchange(steps[from].actions, {}), std::back_inserter(to));
  if (from == into) return;
  std::ranges::copy(steps[from].info.origins, std::back_inserter(steps[into].info.origins));
  std::ranges::copy(std::exchange(steps[from].donated, {}),
                    std::back_inserter(steps[into].donated));
}

void form_wavefronts(std::vector<ProgramStep>& steps, std::span<const Allocation> allocations,
                     const Threads& threads) {
  const auto can_join = [&](size_t s) {
    const auto is_row_loop = [](const Action& action) {
      const auto* const nest = std::get_if<Launcher>(&action);
      return nest != nullptr ? nest->can_join_wavefront()
                             : std::holds_alternative<CopyUnwritten>(action);
    };
    return s < steps.size() && !steps[s].actions.empty() &&
           std::holds_alternative<Launcher>(steps[s].actions.back()) &&
           std::ranges::all_of(steps[s].actions, is_row_loop);
  };
  const auto feeds_next = [&](size_t s) {
    const auto& writer = std::get<Launcher>(steps[s].actions.back());
    const auto& reader = std::get<Launcher>(steps[s + 1].actions.back());
    const std::vector<AllocationId> read = reader.allocations(false);
    return std::ranges::any_of(writer.allocations(true), [&](AllocationId id) {
      return outgrows_caches(threads, static_cast<int64_t>(allocations[id].bytes)) &&
             std::ranges::count(read, id) > 0;
    });
  };
  std::vector<size_t> members;
  for (size_t s = 0; s < steps.size(); ++s) {
    members.push_back(s);
    if (can_join(s) && can_join(s + 1) && feeds_next(s)) continue;
    if (members.size() > 1) group_steps<Wavefront>(steps, members, "");
    members.clear();
  }
}

}  // namespace tarry::cpu
