// Moves the actions of some steps into another.
#pragma once

#include "cpu/steps/actions.h"

namespace tarry::cpu {

// Appends the actions of step `from` to `to`. Its source lines and donated inputs go to `into`.
void move_actions(std::vector<ProgramStep>& steps, size_t from, size_t into,
                  std::vector<Action>& to);

// Makes the first of `members` one action of type Group, whose parts are the actions of them all.
template <class Group>
void group_steps(std::vector<ProgramStep>& steps, const std::vector<size_t>& members,
                 std::string_view kind) {
  Group all;
  for (const size_t s : members) move_actions(steps, s, members[0], all.parts);
  steps[members[0]].actions.emplace_back(std::move(all));
  append(steps[members[0]].info.name, " and ", members.size() - 1, " more", kind);
}

// Groups nests that feed each other arrays that are too large for the caches. It depends on the
// machine, so a compiled model does it when it is run.
void form_wavefronts(std::vector<ProgramStep>& steps, std::span<const Allocation> allocations,
                     const Threads& threads);

}  // namespace tarry::cpu
