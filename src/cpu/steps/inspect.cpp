#include "cpu/steps/inspect.h"

#include <set>

namespace tarry::cpu {
namespace {

using Ids = std::vector<AllocationId>;

Accesses accesses_of_call(const CallBuffers& x) {
  Accesses accesses{{}, x.updated};
  for (const Address& operand : x.operands) accesses.reads.push_back(operand.allocation);
  accesses.writes.insert(accesses.writes.end(), x.results.begin(), x.results.end());
  return accesses;
}

Accesses accesses_of_nest(const Launcher& x) { return {x.allocations(false), x.allocations(true)}; }

std::string name_of_nest(const Launcher& x) {
  return concat("kernel ", x.kernel, " [", join(x.grid.extents, ", "), ']');
}

std::string name_of(const Action& action, const StepList& list) {
  using Name = std::string;
  return match(
      action, [](const Launcher& x) { return name_of_nest(x); },
      [](const CopyUnwritten&) { return Name("copy unwritten"); },
      [](const Undefined&) { return Name("undefined"); }, [](const Copy&) { return Name("copy"); },
      [](const Paste&) { return Name("paste"); }, [](const SaveRegion&) { return Name("save"); },
      [](const SaveOperand&) { return Name("save"); }, [](const Check&) { return Name("check"); },
      [](const HostCall& x) { return concat("host call ", x.op->name()); },
      [&](const RoutineCall& x) { return Name(info(list.routines.at(x.routine).node.prim).name); },
      [](const HorizontalFusion&) { return Name("horizontal fusion"); },
      [](const Wavefront&) { return Name("wavefront"); });
}

const Launcher* epilogue_of(const Action& action) {
  const auto* const call = std::get_if<RoutineCall>(&action);
  return call != nullptr && call->epilogue ? &*call->epilogue : nullptr;
}

void print(std::string& out, const std::string& indent, const std::string& name,
           const Accesses& accesses) {
  const auto listed = [](const Ids& ids) { return concat('$', join(ids, ", $")); };
  append(out, indent, accesses.writes.empty() ? "" : listed(accesses.writes) + " = ", name,
         accesses.reads.empty() ? "" : concat(" (", listed(accesses.reads), ')'), '\n');
}

void print(std::string& out, const std::string& indent, const Action& action,
           const StepList& list) {
  print(out, indent, name_of(action, list), accesses_of(action));
  const std::string inner = indent + "  ";
  for (const Action& part : action.parts()) print(out, inner, part, list);
  if (const Launcher* nest = epilogue_of(action))
    print(out, inner + "epilogue: ", name_of_nest(*nest), accesses_of_nest(*nest));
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
    const Accesses accesses = accesses_of(action);
    // An action reads all its operands until it ends, and so does one whose epilogue has begun.
    read(accesses.reads);
    write(accesses.writes);
    if (const Launcher* nest = epilogue_of(action)) {
      const Accesses epilogue = accesses_of_nest(*nest);
      read(epilogue.reads);
      write(epilogue.writes);
      read(epilogue.reads);
      for (const AllocationId id : epilogue.writes)
        require(std::ranges::count(accesses.reads, id) == 0, id,
                "is an operand, but its epilogue writes it");
    }
    read(accesses.reads);
    if (!std::holds_alternative<HorizontalFusion>(action)) return;
    // The tasks of a part may wait for the last part. By then, only its weights are packed.
    for (const Action& part : action.parts()) {
      const auto& call = std::get<RoutineCall>(part);
      Ids reads = accesses_of(part).reads;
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

Accesses accesses_of(const Action& action) {
  return match(
      action, [](const Launcher& x) { return accesses_of_nest(x); },
      [](const CopyUnwritten& x) { return Accesses{{x.from}, {x.to}}; },
      [](const Undefined& x) { return Accesses{{}, {x.array}}; },
      [](const Copy& x) { return Accesses{{x.from}, {x.to}}; },
      [](const Paste& x) { return Accesses{{x.from}, {x.to}}; },
      [](const SaveRegion& x) { return Accesses{{x.array}}; },
      [](const SaveOperand& x) { return Accesses{{x.array}}; },
      [](const Check& x) { return Accesses{{x.ok.allocation}}; },
      [](const HostCall& x) { return accesses_of_call(x.buffers); },
      [](const RoutineCall& x) { return accesses_of_call(x.buffers); },
      [](const HorizontalFusion&) { return Accesses{}; },
      [](const Wavefront&) { return Accesses{}; });
}

}  // namespace tarry::cpu
