// A compiled model's program for one set of sizes: the engine's steps, and what they work on.
#pragma once

#include "compiled/archive.h"
#include "compiled/custom_call.h"
#include "compiled/manifest.h"
#include "cpu/steps/actions.h"

namespace tarry::compiled {

// Memory that outlasts a run: one of the manifest's parameters, or else of its arrays.
struct Source {
  bool is_argument = false;
  int index = 0;

  bool operator==(const Source&) const = default;
};

struct Plan {
  struct Output {
    ir::Type type;
    int result = -1;  // none if it has no elements
  };
  struct Update {
    Source target;
    int result = 0;
  };
  // The op that a check belongs to, like `aten::embedding at model.py:12`.
  struct CheckedOp {
    int origin = 0;
    std::string description;
  };

  cpu::StepList list;
  std::vector<cpu::Allocation> allocations;  // without their offsets
  std::vector<Source> inputs;                // of the program
  std::vector<cpu::AllocationId> results;
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<CheckedOp> checked_ops;
  std::vector<CustomCall> calls;
  int64_t draws = 0;  // random numbers in one run
};

ArchiveWriter encode(const Plan& plan);
// The variant's plan at these sizes. Checks every index in it, and that every access lies within
// its allocation. The launchers lack what their constructor works out, and the host calls their
// ops.
Plan decode_plan(std::vector<int64_t> words, const Variant& variant,
                 std::span<const int64_t> sizes);

// Calls `visit` on each action, after its parts.
template <class Actions, class Visit>
void for_each_action(Actions& actions, const Visit& visit) {
  for (auto& action : actions) {
    if (auto* const call = std::get_if<cpu::RoutineCall>(&action))
      for_each_action(call->preparation, visit);
    if (auto* const fusion = std::get_if<cpu::HorizontalFusion>(&action))
      for_each_action(fusion->parts, visit);
    visit(action);
  }
}

// In the order of the steps, with the epilogues among the launchers.
template <class Kind>
std::vector<Kind*> actions_of(Plan& plan) {
  std::vector<Kind*> found;
  for (cpu::ProgramStep& step : plan.list.steps) {
    for_each_action(step.actions, [&](cpu::Action& action) {
      if (auto* const own = std::get_if<Kind>(&action)) found.push_back(own);
      if constexpr (std::is_same_v<Kind, cpu::Launcher>) {
        auto* const call = std::get_if<cpu::RoutineCall>(&action);
        if (call != nullptr && call->epilogue) found.push_back(&*call->epilogue);
      }
    });
  }
  return found;
}

// Has the launchers work out what depends on the machine.
void complete_launchers(Plan& plan, const cpu::Target& target, const cpu::Threads& threads);

}  // namespace tarry::compiled
