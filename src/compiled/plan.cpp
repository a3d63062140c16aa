#include "compiled/plan.h"

#include "compiled/plan_checks.h"

namespace tarry::compiled {

using namespace cpu;

// Primitives go by name, so that new ones can be added anywhere.
template <class A>
void fields(A& archive, ir::Prim& prim) {
  std::string name(info(prim).name);
  archive(name);
  if constexpr (A::kReads) {
    const std::optional<ir::Prim> known = ir::prim_named(name);
    expect(known.has_value(), "it has an unknown primitive");
    prim = *known;
  }
}
template <class A>
void fields(A& archive, ir::DType& x) {
  archive.enumerator(x, ir::DType::F64);
}
template <class A>
void fields(A& archive, ir::Type& x) {
  archive(x.dtype, x.shape);
}
template <class A>
void fields(A& archive, ir::Strided& x) {
  archive(x.shape, x.strides, x.offset);
}
template <class A>
void fields(A& archive, ArrayType& x) {
  archive(x.dtype, x.shape, x.strides);
}
template <class A>
void fields(A& archive, RoutineSpec& x) {
  // Routines look only at how many operands the node has.
  x.node.operands = ir::ValueIds(x.node.operands.size());
  archive(x.node.prim, x.node.operands, x.node.attrs, x.operands, x.results);
}

template <class A>
void fields(A& archive, Instruction& x) {
  archive.enumerator(x.kind, Term::Compute);
  archive(x.prim, x.dtype, x.operands[0], x.operands[1], x.operands[2], x.pattern, x.argument);
  // In halves, since it is part of the code, and so no number that sizes may change.
  auto halves = std::bit_cast<std::array<int, 2>>(x.constant);
  archive(halves[0], halves[1]);
  x.constant = std::bit_cast<int64_t>(halves);
}
template <class A>
void fields(A& archive, Kernel::Store& x) {
  archive(x.instruction, x.pattern, x.argument);
}
template <class A>
void fields(A& archive, Kernel& x) {
  archive(x.row_axes, x.axes, x.vector_axis, x.lanes, x.has_scratch, x.patterns, x.body, x.stores);
}
template <class A>
void fields(A& archive, Allocation& x) {
  archive.enumerator(x.kind, Allocation::Dynamic);
  archive(x.bytes, x.first_step, x.last_step, x.input, x.donated_at, x.is_updated_early);
}

// No offset has a run-time part.
template <class A>
void fields(A& archive, Address& x) {
  archive(x.allocation, x.bytes);
}
template <class A>
void fields(A& archive, ShiftedRegion& x) {
  archive(x.region, x.element_bytes);
  x.shift_scalar = -1;
}
template <class A>
void fields(A& archive, Launch::Pointer& x) {
  archive(x.argument);
}
template <class A>
void fields(A& archive, Launch::Scalar& x) {
  archive(x.argument, x.scalar);
}
template <class A>
void fields(A& archive, Launcher& x) {
  Launch& launch = x.launch;
  archive(x.kernel, launch.arguments, launch.pointers, launch.scalars, launch.extents, x.addresses);
}
template <class A>
void fields(A& archive, CopyUnwritten& x) {
  archive(x.from, x.to, x.bytes, x.replaced);
}
template <class A>
void fields(A& archive, Undefined& x) {
  archive(x.array);
}
template <class A>
void fields(A& archive, Copy& x) {
  archive(x.from, x.to, x.bytes);
}
template <class A>
void fields(A& archive, Paste& x) {
  archive(x.from, x.to, x.region);
}
template <class A>
void fields(A& archive, SaveRegion& x) {
  archive(x.array, x.region);
}
template <class A>
void fields(A& archive, Check& x) {
  archive(x.ok, x.origin);
}
template <class A>
void fields(A& archive, CallBuffers& x) {
  archive(x.operands, x.updated, x.results, x.results_are_dynamic);
}
template <class A>
void fields(A& archive, HostCall& x) {
  archive(x.buffers, x.origin);
}
template <class A>
void fields(A& archive, WeightSources::Operand& x) {
  archive(x.address, x.input);
}
template <class A>
void fields(A& archive, WeightSources& x) {
  archive(x.operands, x.inputs, x.runtime_scalars, x.signature, x.shared, x.is_last_use);
}
template <class A>
void fields(A& archive, RoutineCall& x) {
  archive(x.buffers, x.routine, x.is_undoable, x.weights, x.preparation, x.epilogue);
}
template <class A>
void fields(A& archive, HorizontalFusion& x) {
  archive(x.parts);
}

// An action's kind is its place among `Kinds`.
template <class... Kinds, class A>
void one_of(A& archive, Action& action) {
  const std::array holds{std::holds_alternative<Kinds>(action)...};
  auto kind = static_cast<int>(std::ranges::find(holds, true) - holds.begin());
  archive(kind);
  expect_index(kind, holds, "a kind of action");
  const auto transfer = [&]<class Kind>(std::type_identity<Kind>) {
    if (kind-- == 0) archive(A::kReads ? action.emplace<Kind>() : std::get<Kind>(action));
  };
  (transfer(std::type_identity<Kinds>()), ...);
}
template <class A>
void fields(A& archive, Action& x) {
  one_of<Launcher, CopyUnwritten, Undefined, Copy, Paste, SaveRegion, Check, HostCall, RoutineCall,
         HorizontalFusion>(archive, x);
}
template <class A>
void fields(A& archive, ProgramStep& x) {
  archive(x.actions, x.donated);
}

template <class A>
void fields(A& archive, runtime::NamedArgument& x) {
  archive(x.name, x.operand, x.type, x.numbers, x.text);
}
template <class A>
void fields(A& archive, CustomCall::Tensor& x) {
  archive(x.dtype, x.layout, x.is_written);
}
template <class A>
void fields(A& archive, CustomCall& x) {
  archive(x.origin, x.op, x.place, x.arguments, x.operands, x.results);
}
template <class A>
void fields(A& archive, Source& x) {
  archive(x.is_argument, x.index);
}
template <class A>
void fields(A& archive, Plan::Output& x) {
  archive(x.type, x.result);
}
template <class A>
void fields(A& archive, Plan::Update& x) {
  archive(x.target, x.result);
}
template <class A>
void fields(A& archive, Plan::CheckedOp& x) {
  archive(x.origin, x.description);
}
template <class A>
void fields(A& archive, Plan& x) {
  archive(x.list.kernels, x.list.routines, x.list.steps, x.allocations, x.inputs, x.results,
          x.outputs, x.updates, x.checked_ops, x.calls, x.draws);
}

ArchiveWriter encode(const Plan& plan) {
  ArchiveWriter writer;
  writer(plan);
  return writer;
}

Plan decode_plan(std::vector<int64_t> words, const Variant& variant,
                 std::span<const int64_t> sizes) {
  const std::vector<Value> values = Formulas(variant.formulas).at(sizes);
  for (const Patch& patch : variant.patches) {
    const std::optional<int64_t> value = integer_of(values[patch.formula]);
    if (!value) throw Error(Error::Argument, "These sizes are too large");
    words[patch.word] = *value;
  }
  Plan plan;
  ArchiveReader reader(words);
  reader(plan);
  reader.finish();
  check_plan(plan);
  return plan;
}

void complete_launchers(Plan& plan, const Target& target, const Threads& threads) {
  for (Launcher* const x : actions_of<Launcher>(plan)) {
    const Kernel& kernel = plan.list.kernels[x->kernel];
    x->launch.work = work_of(kernel, x->launch.extents, target);
    *x = Launcher(threads, x->kernel, kernel, std::move(x->launch), std::move(x->addresses));
  }
}

}  // namespace tarry::compiled
