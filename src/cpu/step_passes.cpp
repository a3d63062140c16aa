#include "cpu/step_passes.h"

#include "cpu/ops/routines.h"
#include "cpu/steps/inspect.h"

namespace tarry::cpu {
namespace {

// `steps` and the schedule's steps have the same numbers.
struct Context {
  std::vector<ProgramStep>& steps;
  const Schedule& schedule;
  const Threads& threads;

  RoutineCall& call_in(size_t s) const { return std::get<RoutineCall>(steps[s].actions.back()); }

  // Appends the actions of step `from` to `to`. Its source lines and donated inputs go to `into`.
  void move(size_t from, size_t into, std::vector<Action>& to) const {
    std::ranges::move(std::exchange(steps[from].actions, {}), std::back_inserter(to));
    if (from == into) return;
    std::ranges::copy(steps[from].info.origins, std::back_inserter(steps[into].info.origins));
    std::ranges::copy(std::exchange(steps[from].donated, {}),
                      std::back_inserter(steps[into].donated));
  }

  // Makes step `first` one action of type Group, whose parts are the actions of `members`.
  template <class Group>
  void group(const std::vector<size_t>& members, std::string_view kind) const {
    Group all;
    for (const size_t s : members) move(s, members[0], all.parts);
    steps[members[0]].actions.emplace_back(std::move(all));
    append(steps[members[0]].info.name, " and ", members.size() - 1, " more", kind);
  }
};

// The nests that compute a matmul's weights can then be skipped while those are packed.
void fuse_weight_preparation(const Context& c) {
  for (size_t s = 0; s < c.steps.size(); ++s) {
    for (size_t i = s - c.schedule.steps[s].preparing_steps; i < s; ++i)
      c.move(i, s, c.call_in(s).preparation);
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
    c.move(s, s - 1, nest);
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
    if (members.size() > 1) c.group<HorizontalFusion>(members, " of the same input");
    members.clear();
  }
}

// A wavefront goes on while each nest reads an array that the nest before stores, and that is too
// large for the caches.
void form_wavefronts(const Context& c) {
  const auto can_join = [&](size_t s) {
    const auto is_row_loop = [](const Action& action) {
      const auto* const nest = std::get_if<Launcher>(&action);
      return nest != nullptr ? nest->can_join_wavefront()
                             : std::holds_alternative<CopyUnwritten>(action);
    };
    return s < c.steps.size() && !c.steps[s].actions.empty() &&
           std::ranges::all_of(c.steps[s].actions, is_row_loop);
  };
  const auto feeds_next = [&](size_t s) {
    const std::vector<AllocationId>& home = c.schedule.plan.allocation_of;
    return std::ranges::any_of(c.schedule.steps[s].nest.value().stores, [&](const Store& store) {
      return outgrows_caches(c.threads, c.schedule.graph.type(store.value).bytes()) &&
             std::ranges::any_of(c.schedule.steps[s + 1].nest.value().terms, [&](const Term& term) {
               return term.reads_memory() && home[term.value] == home[store.value];
             });
    });
  };
  std::vector<size_t> members;
  for (size_t s = 0; s < c.steps.size(); ++s) {
    members.push_back(s);
    if (can_join(s) && can_join(s + 1) && feeds_next(s)) continue;
    if (members.size() > 1) c.group<Wavefront>(members, "");
    members.clear();
  }
}

constexpr std::array<std::pair<std::string_view, void (*)(const Context&)>, 4> kPasses{{
    {"fuse_weight_preparation", fuse_weight_preparation},
    {"fuse_epilogues", fuse_epilogues},
    {"fuse_horizontally", fuse_horizontally},
    {"form_wavefronts", form_wavefronts},
}};

}  // namespace

void fuse_steps(StepList& list, const Schedule& schedule, const Threads& threads) {
  verify_after("bind", [&] { verify(list, schedule.plan); });
  for (const auto& [name, pass] : kPasses) {
    pass({list.steps, schedule, threads});
    verify_after(name, [&] { verify(list, schedule.plan); });
  }
}

}  // namespace tarry::cpu
