#include "cpu/steps/inspect.h"

#include <set>

namespace tarry::cpu {
namespace {

using Ids = std::vector<AllocationId>;

// Of one action, without the actions inside it.
struct Summary {
  std::string name;
  Ids reads;
  Ids writes;
};

Summary summary_of(const Launcher& x) {
  return {concat("kernel ", x.kernel, " [", join(x.grid.extents, ", "), ']'), x.allocations(false),
          x.allocations(true)};
}

Summary summary_of(std::string name, const CallBuffers& x) {
  Summary summary{std::move(name), {}, x.updated};
  for (const Address& operand : x.operands) summary.reads.push_back(operand.allocation);
  summary.writes.insert(summary.writes.end(), x.results.begin(), x.results.end());
  return summary;
}

Summary summary_of(const Action& action, const StepList& list) {
  return match(
      action, [](const Launcher& x) { return summary_of(x); },
      [](const CopyUnwritten& x) { return Summary{"copy unwritten", {x.from}, {x.to}}; },
      [](const Undefined& x) { return Summary{"undefined", {}, {x.array}}; },
      [](const Copy& x) { return Summary{"copy", {x.from}, {x.to}}; },
      [](const Paste& x) { return Summary{"paste", {x.from}, {x.to}}; },
      [](const SaveRegion& x) { return Summary{"save", {x.array}}; },
      [](const SaveOperand& x) { return Summary{"save", {x.array}}; },
      [](const Check& x) { return Summary{"check", {x.ok.allocation}}; },
      [](const HostCall& x) { return summary_of(concat("host call ", x.op->name()), x.buffers); },
      [&](const RoutineCall& x) {
        return summary_of(std::string(info(list.routines.at(x.routine).node.prim).name), x.buffers);
      },
      [](const HorizontalFusion&) { return Summary{"horizontal fusion"}; },
      [](const Wavefront&) { return Summary{"wavefront"}; });
}

const Launcher* epilogue_of(const Action& action) {
  const auto* const call = std::get_if<RoutineCall>(&action);
  return call != nullptr && call->epilogue ? &*call->epilogue : nullptr;
}

void print(std::string& out, const std::string& indent, const Summary& summary) {
  const auto listed = [](const Ids& ids) { return concat('$', join(ids, ", $")); };
  append(out, indent, summary.writes.empty() ? "" : listed(summary.writes) + " = ", summary.name,
         summary.reads.empty() ? "" : concat(" (", listed(summary.reads), ')'), '\n');
}

void print(std::string& out, const std::string& indent, const Action& action,
           const StepList& list) {
  print(out, indent, summary_of(action, list));
  const std::string inner = indent + "  ";
  for (const Action& part : action.parts()) print(out, inner, part, list);
  if (const Launcher* nest = epilogue_of(action))
    print(out, inner + "epilogue: ", summary_of(*nest));
}

// Follows which allocations hold a value.
class Verifier {
 public:
  Verifier(const StepList& list, const std::vector<Allocation>& all) : list_(list), all_(all) {}

  void run() {
    for (; step_ < std::ssize(list_.steps); ++step_) {
      donated_.insert(list_.steps[step_].donated.begin(), list_.steps[step_].donated.end());
      for (const Action& action : list_.steps[step_].actions) follow(action);
      std::erase_if(written_, [&](AllocationId id) {
        return all_[id].kind == Allocation::Dynamic && all_[id].last_step <= step_;
      });
    }
    for (AllocationId id = 0; id < std::ssize(all_); ++id) {
      if (all_[id].last_step == step_) read({id});
    }
  }

 private:
  void follow(const Action& action) {
    for (const Action& part : action.parts()) follow(part);
    const Summary summary = summary_of(action, list_);
    // An action reads all its operands until it ends, and so does one whose epilogue has begun.
    read(summary.reads);
    write(summary.writes);
    if (const Launcher* nest = epilogue_of(action)) {
      const Summary epilogue = summary_of(*nest);
      read(epilogue.reads);
      write(epilogue.writes);
      read(epilogue.reads);
      for (const AllocationId id : epilogue.writes)
        require(std::ranges::count(summary.reads, id) == 0, id,
                "is an operand, but its epilogue writes it");
    }
    read(summary.reads);
    if (!std::holds_alternative<HorizontalFusion>(action)) return;
    // The tasks of a part may wait for the last part. By then, only its weights are packed.
    for (const Action& part : action.parts()) {
      const auto& call = std::get<RoutineCall>(part);
      Ids reads = summary_of(part, list_).reads;
      reads.erase(reads.begin() + 1, reads.begin() + 1 + std::ssize(call.weights.value().operands));
      read(reads);
      read(call.buffers.results);
    }
  }

  void read(const Ids& ids) const {
    for (const AllocationId id : ids)
      require(all_.at(id).kind == Allocation::Input || written_.contains(id), id,
              "is read, but holds no value");
  }

  void write(const Ids& ids) {
    for (const AllocationId id : ids) {
      const Allocation& x = all_.at(id);
      require(x.kind != Allocation::Input || x.is_updated_early || donated_.contains(id), id,
              "is an input that is written before it is donated");
      std::erase_if(written_, [&](AllocationId other) {
        const Allocation& y = all_[other];
        return x.kind == Allocation::Arena && y.kind == Allocation::Arena &&
               x.offset < y.offset + y.bytes && y.offset < x.offset + x.bytes;
      });
      if (x.kind != Allocation::Input) written_.insert(id);
    }
  }

  void require(bool holds, AllocationId id, std::string_view fault) const {
    ensure(holds, "in step ", step_, ", $", id, ' ', fault);
  }

  const StepList& list_;
  const std::vector<Allocation>& all_;
  std::set<AllocationId> written_;
  std::set<AllocationId> donated_;
  int step_ = 0;
};

}  // namespace

std::string to_string(const StepList& list, const MemoryPlan& plan) {
  std::string out;
  for (size_t id = 0; id < plan.allocations.size(); ++id) {
    const Allocation& x = plan.allocations[id];
    append(out, '$', id, ": ", x.bytes, " bytes, ",
           x.kind == Allocation::Input    ? concat("input ", x.input)
           : x.kind == Allocation::Arena  ? concat("at ", x.offset, " in the arena")
           : x.kind == Allocation::Output ? "output"
                                          : "allocated by its step",
           '\n');
  }
  for (const ProgramStep& step : list.steps) {
    if (step.actions.empty()) continue;
    append(out, step.info.name, step.donated.empty() ? "" : ", overwriting $",
           join(step.donated, ", $"), ":\n");
    for (const Action& action : step.actions) print(out, "  ", action, list);
  }
  return out;
}

void verify(const StepList& list, const std::vector<Allocation>& allocations) {
  Verifier(list, allocations).run();
}

Accesses accesses_of(const Action& action, const StepList& list) {
  Summary summary = summary_of(action, list);
  return {std::move(summary.reads), std::move(summary.writes)};
}

}  // namespace tarry::cpu
