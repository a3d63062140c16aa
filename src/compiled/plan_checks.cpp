#include "compiled/plan_checks.h"

#include "compiled/plan.h"

namespace tarry::compiled {
namespace {

using namespace cpu;

constexpr size_t kMaxAxes = 64;
constexpr int kMaxLanes = 1024;
constexpr int kRuntimeScalars = 2;

// Doubles hold any size that passes exactly, and cannot overflow on one that does not.
double real(int64_t x) { return static_cast<double>(x); }

void check_size(int64_t x) { expect(x >= 0 && x <= kMaxArrayBytes, "a size is out of range"); }

double elements_of(const ir::Dims& shape) {
  expect(shape.size() <= kMaxAxes, "an array has too many dimensions");
  double count = 1;
  for (const int64_t extent : shape) {
    check_size(extent);
    count *= real(std::max<int64_t>(extent, 1));
  }
  expect(count <= real(kMaxArrayBytes), "an array is too large");
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

// In elements, from the first to the last.
double span_of(const ir::Dims& shape, const ir::Dims& strides) {
  expect(shape.size() == strides.size(), "an array lacks a stride");
  std::ranges::for_each(strides, check_size);
  if (elements_of(shape) == 0) return 0;
  double span = 1;
  for (size_t d = 0; d < shape.size(); ++d) span += real(shape[d] - 1) * real(strides[d]);
  return span;
}

double bytes_of(const ir::Type& type) { return elements_of(type.shape) * size_of(type.dtype); }

class PlanChecker {
 public:
  explicit PlanChecker(const Plan& plan) : plan_(plan) {}

  void run() const {
    for (const Allocation& allocation : plan_.allocations) check(allocation);
    for (const Kernel& kernel : plan_.list.kernels) check(kernel);
    for (const ProgramStep& step : plan_.list.steps) {
      for (const AllocationId id : step.donated)
        expect(at(id).kind == Allocation::Input, "a temporary is donated");
      for_each_action(step.actions, [&](const Action& action) { check(action); });
    }
    for (const AllocationId id : plan_.results) at(id);
    for (const Plan::Output& output : plan_.outputs) {
      if (bytes_of(output.type) == 0 && output.result == -1) continue;
      expect_index(output.result, plan_.results, "a result");
      expect(bytes_of(output.type) == real(at(plan_.results[output.result]).bytes),
             "an output and its memory differ in size");
    }
    for (const Plan::Update& update : plan_.updates)
      expect_index(update.result, plan_.results, "a result");
  }

 private:
  const Allocation& at(AllocationId id) const {
    expect_index(id, plan_.allocations, "an allocation");
    return plan_.allocations[id];
  }

  void check_access(AllocationId id, double offset, double bytes) const {
    expect(offset >= 0 && bytes >= 0 && (bytes == 0 || offset + bytes <= real(at(id).bytes)),
           "a step reaches outside its memory");
    at(id);
  }
  void check_access(AllocationId id, const ShiftedRegion& x) const {
    expect(x.element_bytes > 0, "an element has no size");
    check_access(id, real(x.region.offset) * x.element_bytes,
                 span_of(x.region.shape, x.region.strides) * x.element_bytes);
  }

  void check(const Allocation& x) const {
    if (x.bytes > kMaxArrayBytes) throw Error(Error::Argument, "These sizes are too large");
    const int64_t steps = std::ssize(plan_.list.steps);
    const bool lasts = x.kind == Allocation::Input || x.kind == Allocation::Output;
    expect(x.first_step >= 0 && x.first_step <= x.last_step && (lasts || x.first_step < steps) &&
               x.last_step < steps + (x.kind != Allocation::Arena),
           "an allocation outlives the steps");
    if (x.kind == Allocation::Input) expect_index(x.input, plan_.inputs, "an input");
  }

  static void check(const Kernel& x) {
    expect(x.row_axes >= 1 && x.row_axes <= x.axes && x.vector_axis >= 0 &&
               x.vector_axis < x.axes && x.lanes >= 1 && x.lanes <= kMaxLanes &&
               !x.stores.empty() && (!x.has_scratch || x.row_axes < x.axes),
           "a kernel's loops make no sense");
    for (const Pattern& pattern : x.patterns)
      expect(std::ssize(pattern) == x.axes, "a kernel lacks a stride");
    for (const Instruction& i : x.body) {
      if (i.kind != Term::Compute) expect_index(i.pattern, x.patterns, "a kernel's strides");
    }
    for (const Kernel::Store& store : x.stores) {
      expect_index(store.pattern, x.patterns, "a kernel's strides");
      expect_index(store.instruction, x.body, "a kernel's instruction");
    }
  }

  void check(const Launcher& x) const {
    expect_index(x.kernel, plan_.list.kernels, "a kernel");
    const Kernel& kernel = plan_.list.kernels[x.kernel];
    const Launch& launch = x.launch;
    const auto argument = [&](int64_t i) {
      expect_index(i, launch.arguments, "a kernel's argument");
      return launch.arguments[i];
    };
    expect(
        std::ssize(launch.extents) == kernel.axes && x.addresses.size() == launch.pointers.size(),
        "a launch does not suit its kernel");
    for (size_t i = 0; i < x.addresses.size(); ++i) {
      argument(launch.pointers[i].argument);
      at(x.addresses[i].allocation);
    }
    for (const Launch::Scalar& scalar : launch.scalars) {
      argument(scalar.argument);
      expect(scalar.scalar >= 0 && scalar.scalar < kRuntimeScalars, "it has an unknown scalar");
    }
    std::vector<double> spans;
    for (const Pattern& pattern : kernel.patterns) {
      ir::Dims strides;
      for (const int code : pattern)
        strides.push_back(code >= 0 ? argument(code) : stride_in(launch, code));
      spans.push_back(span_of(launch.extents, strides));
    }
    const auto check_pointer = [&](int number, ir::DType dtype, double span) {
      const auto pointer = std::ranges::find(launch.pointers, number, &Launch::Pointer::argument);
      expect(pointer != launch.pointers.end(), "a launch lacks an address");
      const Address& address = x.addresses[pointer - launch.pointers.begin()];
      check_access(address.allocation, real(address.bytes), span * size_of(dtype));
    };
    for (const Instruction& i : kernel.body) {
      if (i.kind == Term::Load) check_pointer(i.argument, i.dtype, spans[i.pattern]);
      if (i.kind != Term::Gather) continue;
      const double table =
          span_of({argument(int64_t{i.argument} + 2)}, {argument(int64_t{i.argument} + 1)});
      check_pointer(i.argument, i.dtype, spans[i.pattern] == 0 ? 0 : spans[i.pattern] + table - 1);
    }
    for (const Kernel::Store& store : kernel.stores)
      check_pointer(store.argument, kernel.body[store.instruction].dtype, spans[store.pattern]);
  }

  void check(const RoutineCall& x) const {
    expect_index(x.routine, plan_.list.routines, "a routine");
    const RoutineSpec& spec = plan_.list.routines[x.routine];
    const ir::PrimInfo& prim = info(spec.node.prim);
    const auto count = std::ssize(spec.operands);
    expect(prim.family == ir::Family::Library && count >= prim.min_operands &&
               count <= prim.max_operands && x.buffers.operands.size() == spec.operands.size() &&
               x.buffers.updated.empty() && x.buffers.results.size() == spec.results.size() &&
               !spec.results.empty(),
           "a call does not suit its routine");
    for (size_t i = 0; i < spec.operands.size(); ++i) {
      const ArrayType& type = spec.operands[i];
      check_access(x.buffers.operands[i].allocation, real(x.buffers.operands[i].bytes),
                   span_of(type.shape, type.strides) * size_of(type.dtype));
    }
    for (size_t i = 0; i < spec.results.size(); ++i)
      check_access(x.buffers.results[i], 0, bytes_of(spec.results[i]));
    if (x.epilogue) check(*x.epilogue);
    if (!x.weights) return;
    expect(!x.weights->operands.empty() && std::ssize(x.weights->operands) < count &&
               x.weights->runtime_scalars.size() <= kRuntimeScalars,
           "a call lacks its weights");
    for (const WeightSources::Operand& operand : x.weights->operands) {
      at(operand.address.allocation);
      if (operand.input != -1) expect_index(operand.input, plan_.inputs, "an input");
    }
    for (const int input : x.weights->inputs) expect_index(input, plan_.inputs, "an input");
  }

  void check(const HostCall& x) const {
    const auto call = std::ranges::find(plan_.calls, x.origin, &CustomCall::origin);
    expect(call != plan_.calls.end() && call->operands.size() == x.buffers.operands.size() &&
               call->results.size() == x.buffers.results.size(),
           "a custom op lacks a tensor");
    const auto check_tensor = [&](AllocationId id, const CustomCall::Tensor& tensor) {
      expect(tensor.layout.shape.size() <= kMaxRank,
             "a custom op's tensor has too many dimensions");
      check_access(id, {tensor.layout, -1, size_of(tensor.dtype)});
    };
    for (size_t i = 0; i < call->operands.size(); ++i)
      check_tensor(x.buffers.operands[i].allocation, call->operands[i]);
    for (size_t i = 0; i < call->results.size(); ++i)
      check_tensor(x.buffers.results[i], call->results[i]);
    for (const AllocationId id : x.buffers.updated) at(id);
    for (const runtime::NamedArgument& argument : call->arguments) {
      if (argument.operand != -1) expect_index(argument.operand, call->operands, "a tensor");
      expect(!argument.type ||
                 (argument.type->rank() <= 1 &&
                  elements_of(argument.type->shape) == real(std::ssize(argument.numbers))),
             "a custom op lacks a number");
    }
  }

  void check(const Action& action) const {
    const auto check_copy = [&](const auto& x) {
      for (const AllocationId id : {x.from, x.to}) check_access(id, 0, real(x.bytes));
    };
    match(
        action, [&](const Launcher& x) { check(x); }, [&](const RoutineCall& x) { check(x); },
        [&](const HostCall& x) { check(x); }, [&](const Undefined& x) { at(x.array); },
        [&](const Copy& x) { check_copy(x); },
        [&](const CopyUnwritten& x) {
          check_copy(x);
          check_access(x.to, x.replaced);
        },
        [&](const Paste& x) {
          check_access(x.to, x.region);
          check_access(x.from, 0, elements_of(x.region.region.shape) * x.region.element_bytes);
        },
        [&](const SaveRegion& x) { check_access(x.array, x.region); },
        [&](const Check& x) { check_access(x.ok.allocation, real(x.ok.bytes), 1); },
        [&](const HorizontalFusion& x) {
          for (const Action& part : x.parts) {
            const auto* const call = std::get_if<RoutineCall>(&part);
            expect(call != nullptr && call->weights, "a group of matmuls has something else");
          }
        },
        [](const auto&) {});
  }

  const Plan& plan_;
};

}  // namespace

void check_plan(const Plan& plan) { PlanChecker(plan).run(); }

}  // namespace tarry::compiled
