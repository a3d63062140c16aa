// A program is data. It is a list of steps, each a few typed actions on the allocations of its
// memory plan. An action names its machine code by number, so it can be verified and printed before
// anything is compiled.
#pragma once

#include <variant>

#include "cpu/steps/launcher.h"
#include "cpu/steps/weights.h"

namespace tarry::cpu {

struct Action;

// Does nothing. The array may hold anything, and later actions write parts of it.
struct Undefined {
  AllocationId array;
};

struct Copy {
  AllocationId from, to;
  int64_t bytes;
};

// Fills a region of `to` from a staging buffer: see memory_plan.h.
struct Paste {
  AllocationId from, to;
  ShiftedRegion region;
};

// Puts a region that is about to be overwritten in the undo log.
struct SaveRegion {
  AllocationId array;
  ShiftedRegion region;
};

// Likewise for an operand of a host call, whose offset is the runtime scalar `scalar`.
struct SaveOperand {
  AllocationId array;
  std::shared_ptr<const ir::Callee> callee;
  int operand;
  int64_t scalar;
};

// Fails the program unless the byte at `ok` is true.
struct Check {
  Address ok;
  int origin = -1;
};

// What a call of a routine or of the host is given.
struct CallBuffers {
  std::vector<Address> operands;
  std::vector<AllocationId> updated;  // the homes of the operands that it updates in place
  std::vector<AllocationId> results;
  bool results_are_dynamic = false;  // then it allocates them, or they are allocated just before it
};

struct HostCall {
  CallBuffers buffers;
  std::shared_ptr<const runtime::HostOp> op;
  int origin;
  int64_t first_runtime_scalar;
  int64_t scratch_bytes;
};

struct RoutineCall {
  CallBuffers buffers;
  int routine;
  bool is_undoable = false;
  // The rest is for matmuls and forward convolutions: see matmul_steps.h.
  std::optional<WeightSources> weights;
  std::vector<Action> preparation;  // computes the weights, in the runs that need them unpacked
  std::optional<Launcher> epilogue;
};

// Matmuls of one input, whose tasks share one parallel loop.
struct HorizontalFusion {
  std::vector<Action> parts;
};

// Launchers and their copies, interleaved: see wavefront.h.
struct Wavefront {
  std::vector<Action> parts;
};

struct Action
    : std::variant<Launcher, CopyUnwritten, Undefined, Copy, Paste, SaveRegion, SaveOperand, Check,
                   HostCall, RoutineCall, HorizontalFusion, Wavefront> {
  using variant::variant;

  void run(Run& run) const;
  // The actions inside it, but for an epilogue.
  std::span<const Action> parts() const;
};

// There is one for each step of the schedule. Fusion leaves some with no actions.
struct ProgramStep {
  runtime::StepInfo info;
  std::vector<Action> actions;
  std::vector<AllocationId> donated;  // inputs that this step is the first to overwrite
};

// A primitive that is never fused, with the layouts of its arrays. Equal layers share one.
struct RoutineSpec {
  ir::Node node;
  std::vector<ArrayType> operands;
  std::vector<ir::Type> results;
};

struct StepList {
  std::vector<ProgramStep> steps;
  std::vector<Kernel> kernels;
  std::vector<RoutineSpec> routines;
};

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

// Calls the first case that takes the action's type.
template <class... Cases>
auto match(const Action& action, Cases... cases) {
  return std::visit(Overloaded<Cases...>{cases...}, static_cast<const Action::variant&>(action));
}

}  // namespace tarry::cpu
