// A compiled graph: its steps, their machine code, and their memory plan.
//
// A program never changes once it is built, and all the state of a run is in its Run. So several
// threads may run one program at once, on inputs that they share.
#pragma once

#include "cpu/donation.h"
#include "cpu/steps/actions.h"

namespace tarry::cpu {

class Program final : public runtime::Executable {
 public:
  Program(std::vector<Allocation> allocations, size_t arena_bytes,
          std::vector<AllocationId> outputs, std::vector<ProgramStep> steps, Linked code,
          const Threads& threads);

  std::vector<runtime::BufferRef> run(const runtime::Arguments& arguments) const override;
  runtime::MemoryUse memory() const override;

 private:
  // What is worked out about each step.
  struct Needs {
    int64_t scratch_bytes = 0;
    int64_t work = 0;  // in vector instructions
    bool uses_library = false;
    std::vector<AllocationId> released;  // dynamic allocations that it is the last to read
    int64_t bytes_to_finish = 0;         // the most that routines allocate from this step on
    size_t team_until = 0;  // if not 0, the team is started here, for the steps before that one
  };

  void add_needs(const Action& action, Needs& needs) const;
  void estimate_bytes_to_finish();
  void plan_teams();
  // Allocates the outputs and finds every fixed address. Returns the arena.
  runtime::BufferRef allocate(Run& run) const;
  void run_step(size_t s, Run& run, DonationGuard& donations) const;

  std::vector<Allocation> allocations_;
  size_t arena_bytes_;
  std::vector<ProgramStep> steps_;
  std::vector<Needs> needs_;  // by step
  Linked code_;
  std::vector<AllocationId> outputs_;
  const Threads& threads_;
};

}  // namespace tarry::cpu
