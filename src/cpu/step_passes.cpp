#include "cpu/step_passes.h"

#include "cpu/ops/routines.h"
#include "cpu/steps/grouping.h"
#include "cpu/steps/inspect.h"

namespace tarry::cpu {
namespace {

// `steps` and the schedule's steps have the same numbers.
struct Context {
  std::vector<ProgramStep>& steps;
  const Schedule& schedule;

  RoutineCall& call_in(size_t s) const { return std::get<RoutineCall>(steps[s].actions.back()); }
};

// The nests that compute a matmul's weights can then be skipped while those are packed.
void fuse_weight_preparation(const Context& c) {
  for (size_t s = 0; s < c.steps.size(); ++s) {
    for (size_t i = s - c.schedule.steps[s].preparing_steps; i < s; ++i)
      move_actions(c.steps, i, s, c.call_in(s).preparation);
  }
}

// A convolution of the library's allocates its result, which an epilogue would not find.
void fuse_epilogues(const Context& c) {
  for (size_t s = 1; s < c.steps.size(); ++s) {
    if (!is_epilogue(c.schedule.steps[s]) || c.steps[s].actions.empty()) continue;
    const ScheduledStep& producer = c.schedule.steps[s - 1];
    const ir::Node& node = c.schedule.graph.nodes[producer.node];
    if (!std::get<Launcher>(c.steps[s].actions.front()).launch.runs_on_blocks ||
        !(is_matmul(node) ||
          has_own_convolution(node, operand_types(c.schedule.graph, producer)))) {
      continue;
    }
    std::vector<Action> nest;
    move_actions(c.steps, s, s - 1, nest);
    c.call_in(s - 1).epilogue = std::get<Launcher>(std::move(nest.front()));
    append(c.steps[s - 1].info.name, " and ", c.steps[s].info.name);
  }
}

void fuse_horizontally(const Context& c) {
  std::vector<size_t> members;
  for (size_t s = 0; s < c.steps.size(); ++s) {
    if (c.schedule.steps[s].nest) continue;
    members.push_back(s);
    if (fuses_with_next_matmul(c.schedule.graph, c.schedule.steps, s)) continue;
    if (members.size() > 1) group_steps<HorizontalFusion>(c.steps, members, " of the same input");
    members.clear();
  }
}

constexpr std::array<std::pair<std::string_view, void (*)(const Context&)>, 3> kPasses{{
    {"fuse_weight_preparation", fuse_weight_preparation},
    {"fuse_epilogues", fuse_epilogues},
    {"fuse_horizontally", fuse_horizontally},
}};

}  // namespace

void fuse_steps(StepList& list, const Schedule& schedule) {
  verify_after("bind", [&] { verify(list, schedule.plan.allocations); });
  for (const auto& [name, pass] : kPasses) {
    pass({list.steps, schedule});
    verify_after(name, [&] { verify(list, schedule.plan.allocations); });
  }
}

}  // namespace tarry::cpu
