// Emits a kernel. Every kernel has one form: row loops, around stages of column loops (space.h).
//
// One axis is vectorised, and its last partial vector, the tail, is masked. If it is a column axis,
// per-row values are scalars, and a reduction ends by folding its lanes. If it is a row axis, each
// lane is a row of its own. Each instruction is emitted in the outermost loop in which all the axes
// that it depends on have their indices.
#include <algorithm>

#include "cpu/codegen/emit.h"
#include "cpu/fusion/stages.h"

namespace tarry::cpu {
namespace {

using ir::DType;
using ir::Prim;

// A float sum adds this many terms in each lane, and then adds that partial sum to a double. So its
// rounding error does not grow with the length of the row.
constexpr int64_t kCascadeTerms = 32;

std::string_view memory_element(DType dtype) {
  return dtype == DType::Bool ? "i8" : element_of(dtype);
}

class KernelEmitter {
 public:
  KernelEmitter(Writer& w, const Kernel& kernel, const Target& target)
      : w_(w), kernel_(kernel), target_(target), plan_(plan_stages(kernel)) {}

  void run(std::string_view name) {
    w_.begin_function(name, "ptr noalias %arguments, ptr noalias %bounds, ptr noalias %scratch");
    load_arguments();
    Scope scope{std::vector<Reg>(kernel_.body.size()), std::vector<Reg>(kernel_.body.size()),
                std::vector<Reg>(kernel_.patterns.size(), integer(0))};
    rows(0, scope);
    w_.end_function();
  }

 private:
  // What has been computed at one point in the nest. A loop body works on a copy.
  struct Scope {
    std::vector<Reg> values;     // by instruction
    std::vector<Reg> splats;     // by instruction: its value in every lane, if a scalar float
    std::vector<Reg> positions;  // by pattern: the first lane's offset, in elements
    uint64_t bound = 0;          // a bit for each axis that has its index
    int stages_done = 0;
    Reg mask;  // set only in the tail
  };
  using Body = std::function<void(Scope&)>;

  struct Accumulator {
    int instruction;
    Writer::Variable running;
    Writer::Variable total;  // the double that a float sum moves to; otherwise unset
  };

  Reg load_word(std::string_view array, int index, std::string_view element) {
    return w_.load(w_.advance({concat('%', array), "ptr"}, "i64", integer(index)), element, 1);
  }

  void load_arguments() {
    const auto load = [&](int index, std::string_view element) {
      if (index < 0) return;
      if (std::ssize(arguments_) <= index) arguments_.resize(index + 1);
      arguments_[index] = load_word("arguments", index, element);
    };
    for (const Pattern& pattern : kernel_.patterns) {
      for (int stride : pattern) load(stride, "i64");
    }
    for (const Instruction& i : kernel_.body) {
      load(i.argument,
           i.kind == Term::Load || i.kind == Term::Gather ? "ptr" : element_of(i.dtype));
      for (int extra = 1; i.kind == Term::Gather && extra <= 2; ++extra)
        load(i.argument + extra, "i64");
    }
    for (const Kernel::Store& store : kernel_.stores) load(store.argument, "ptr");
    for (int i = 0; i < 2 * kernel_.axes; ++i) bounds_.push_back(load_word("bounds", i, "i64"));
  }

  const Reg& start_of(int axis) const { return bounds_[size_t{2} * axis]; }
  const Reg& end_of(int axis) const { return bounds_[size_t{2} * axis + 1]; }
  Reg stride_of(int code) const {
    return code >= 0 ? arguments_[code] : integer(code == kUnitStride ? 1 : 2);
  }

  // Emits `body` for one index of an axis.
  void enter(Scope scope, int axis, const Reg& index, const Body& body) {
    scope.bound |= uint64_t{1} << axis;
    for (size_t p = 0; p < kernel_.patterns.size(); ++p) {
      const int stride = kernel_.patterns[p][axis];
      if (stride == kZeroStride) continue;
      scope.positions[p] = w_.op("add", scope.positions[p], w_.op("mul", index, stride_of(stride)));
    }
    body(scope);
  }

  // Loops over an axis. `after_block`, if given, runs after every kCascadeTerms iterations and
  // after the last.
  void loop(const Scope& scope, int axis, const Body& body,
            const std::function<void()>& after_block = {}) {
    const int64_t step = axis == kernel_.vector_axis ? kernel_.lanes : 1;
    const Reg left = w_.op("and", w_.op("sub", end_of(axis), start_of(axis)), integer(step - 1));
    const Reg end = w_.op("sub", end_of(axis), left);
    const auto iterate = [&](const Reg& from, const Reg& to) {
      w_.loop(from, to, step, [&](const Reg& index) { enter(scope, axis, index, body); });
    };
    if (after_block) {
      w_.loop(start_of(axis), end, step * kCascadeTerms, [&](const Reg& from) {
        iterate(from,
                w_.intrinsic("smin", {w_.op("add", from, integer(step * kCascadeTerms)), end}));
        after_block();
      });
    } else {
      iterate(start_of(axis), end);
    }
    if (step == 1) return;
    w_.when(w_.compare("icmp ne", left, integer(0)), [&] {
      Scope tail = scope;
      tail.mask = w_.compare("icmp slt", Writer::lane_numbers(kernel_.lanes, "i32"),
                             w_.cast("trunc", left, "i32"));
      enter(tail, axis, end, body);
      if (after_block) after_block();
    });
  }

  void rows(int axis, Scope& scope) {
    compute_ready(scope, nullptr);
    if (axis < kernel_.row_axes) {
      loop(scope, axis, [&](Scope& inner) { rows(axis + 1, inner); });
      return;
    }
    for (const Stage& stage : plan_.stages) {
      run_stage(stage, scope);
      ++scope.stages_done;
      compute_ready(scope, nullptr);
    }
    for (const Kernel::Store& each : plan_.row_stores) store(each, scope);
  }

  void run_stage(const Stage& stage, Scope& scope) {
    std::vector<Accumulator> accumulators;
    for (int i : stage.reductions) {
      const Instruction& reduction = kernel_.body[i];
      Accumulator& a = accumulators.emplace_back(Accumulator{i});
      a.running =
          w_.variable(w_.splat(emit_identity(reduction.prim, reduction.dtype), kernel_.lanes));
      if (reduction.prim == Prim::ReduceSum && is_float(reduction.dtype)) {
        a.total = w_.variable(w_.splat(real(0, "double"), kernel_.lanes));
      }
    }
    columns(kernel_.row_axes, scope, stage, accumulators, w_.variable(integer(0)));
    for (const Accumulator& a : accumulators) {
      const Instruction& reduction = kernel_.body[a.instruction];
      Reg result = w_.get(a.total.slot ? a.total : a.running);
      if (kernel_.vector_axis >= kernel_.row_axes) {
        result = emit_horizontal(w_, reduction.prim, a.total.slot ? DType::F64 : reduction.dtype,
                                 result);
      }
      define(scope, a.instruction, w_.cast("fptrunc", result, element_of(reduction.dtype)));
    }
  }

  // `cursor` is the current column's index in scratch, where each innermost loop fills whole
  // vectors.
  void columns(int axis, Scope& scope, const Stage& stage,
               const std::vector<Accumulator>& accumulators, const Writer::Variable& cursor) {
    if (axis == kernel_.axes) return column(scope, stage, accumulators, cursor);
    compute_ready(scope, &stage);
    std::function<void()> cascade;
    if (axis + 1 == kernel_.axes && std::ranges::any_of(accumulators, [](const Accumulator& a) {
          return bool(a.total.slot);
        })) {
      cascade = [&] {
        for (const Accumulator& a : accumulators) {
          if (!a.total.slot) continue;
          const Reg block = w_.cast("fpext", w_.get(a.running), "double");
          w_.set(a.total, w_.op("fadd", w_.get(a.total), block));
          w_.set(a.running, a.running.like);
        }
      };
    }
    loop(
        scope, axis, [&](Scope& inner) { columns(axis + 1, inner, stage, accumulators, cursor); },
        cascade);
  }

  void column(Scope& scope, const Stage& stage, const std::vector<Accumulator>& accumulators,
              const Writer::Variable& cursor) {
    const Reg passed = w_.get(cursor);
    w_.set(cursor, w_.op("add", passed, integer(kernel_.lanes)));
    const auto saved_at = [&](int i) {
      const Reg slot =
          w_.advance({"%scratch", "ptr"}, "i8", integer(plan_.slot[i] * kScratchSlotBytes));
      return advance(slot, kernel_.body[i].dtype, passed);
    };
    for (int i : stage.restores)
      scope.values[i] = read(saved_at(i), kernel_.body[i].dtype, kernel_.lanes, {});
    compute_ready(scope, &stage);
    for (int i : stage.saves) write(saved_at(i), kernel_.body[i].dtype, scope.values[i], {});

    for (const Accumulator& a : accumulators) {
      const Instruction& r = kernel_.body[a.instruction];
      Reg term = scope.values[r.operands[0]];
      if (scope.mask) term = w_.select(scope.mask, term, emit_identity(r.prim, r.dtype));
      w_.set(a.running, emit_pointwise(w_, ir::combiner(r.prim), r.dtype, r.dtype,
                                       {w_.get(a.running), term}, target_));
    }
    for (const Kernel::Store& each : stage.stores) store(each, scope);
  }

  // Emits each instruction that can be computed here and has not been; within a stage, only those
  // that it needs.
  void compute_ready(Scope& scope, const Stage* stage) {
    for (size_t i = 0; i < kernel_.body.size(); ++i) {
      const bool ready = (plan_.axes[i] & ~scope.bound) == 0 && plan_.ready[i] <= scope.stages_done;
      if (ready && !scope.values[i] && (stage == nullptr || stage->computes[i])) {
        define(scope, i, compute(kernel_.body[i], scope));
      }
    }
  }

  // A scalar is splatted where it is defined, since LLVM would not hoist that out of the loop.
  void define(Scope& scope, size_t i, const Reg& value) {
    scope.values[i] = value;
    const DType dtype = kernel_.body[i].dtype;
    if (value.lanes == 1 && is_float(dtype) && !is_half(dtype))
      scope.splats[i] = w_.splat(value, kernel_.lanes);
  }

  Reg compute(const Instruction& instruction, const Scope& scope) {
    std::vector<Reg> operands;
    DType operand_dtype = instruction.dtype;
    const bool is_vector = std::ranges::any_of(
        instruction.operands, [&](int i) { return i >= 0 && scope.values[i].lanes > 1; });
    for (int operand : instruction.operands) {
      if (operand < 0) continue;
      const Reg& splat = scope.splats[operand];
      operands.push_back(is_vector && splat ? splat : scope.values[operand]);
      operand_dtype = kernel_.body[operand].dtype;
    }
    if (instruction.kind == Term::Position) {
      return w_.op("add", arguments_[instruction.argument],
                   lane_positions(instruction.pattern, scope));
    }
    if (instruction.kind != Term::Compute) return load(instruction, operands, scope);
    switch (instruction.prim) {
      case Prim::Scalar: return arguments_[instruction.argument];
      case Prim::Constant: return emit_constant(instruction.dtype, instruction.constant);
      case Prim::Uniform:
        return emit_uniform(w_, instruction.dtype, operands[0],
                            w_.op("add", operands[1], operands[2]));
      default:
        return emit_pointwise(w_, instruction.prim, operand_dtype, instruction.dtype, operands,
                              target_);
    }
  }

  int lane_stride(int pattern) const {
    return kernel_.lanes == 1 ? kZeroStride : kernel_.patterns[pattern][kernel_.vector_axis];
  }

  Reg lane_positions(int pattern, const Scope& scope) {
    const int stride = lane_stride(pattern);
    if (stride == kZeroStride) return scope.positions[pattern];
    const Reg lanes = w_.op("mul", Writer::lane_numbers(kernel_.lanes, "i64"), stride_of(stride));
    return w_.op("add", scope.positions[pattern], lanes);
  }

  Reg advance(const Reg& pointer, DType dtype, const Reg& elements) {
    return w_.advance(pointer, memory_element(dtype), elements);
  }

  // One pointer if the lanes are consecutive or all the same, and otherwise one for each.
  Reg address(Reg base, DType dtype, int pattern, const Scope& scope) {
    const int stride = lane_stride(pattern);
    base = advance(base, dtype, scope.positions[pattern]);
    if (stride == kZeroStride || (stride == kUnitStride && base.lanes == 1)) return base;
    return advance(base, dtype,
                   w_.op("mul", Writer::lane_numbers(kernel_.lanes, "i64"), stride_of(stride)));
  }

  Reg load(const Instruction& instruction, const std::vector<Reg>& operands, const Scope& scope) {
    Reg base = arguments_[instruction.argument];
    if (instruction.kind == Term::Gather) {
      const Reg last = w_.op("sub", arguments_[instruction.argument + 2], integer(1));
      const Reg index = w_.intrinsic("umin", {operands[0], last});
      base = advance(base, instruction.dtype,
                     w_.op("mul", index, arguments_[instruction.argument + 1]));
    }
    if (base.lanes == 1 && lane_stride(instruction.pattern) == kDoubleStride)
      return every_other(advance(base, instruction.dtype, scope.positions[instruction.pattern]),
                         instruction.dtype, scope.mask);
    const Reg from = address(base, instruction.dtype, instruction.pattern, scope);
    const bool uniform = from.lanes == 1 && lane_stride(instruction.pattern) == kZeroStride;
    return read(from, instruction.dtype, uniform ? 1 : kernel_.lanes, scope.mask);
  }

  // Loads with a stride of 2 as two vectors and a shuffle, for a fraction of a gather's cost. The
  // two overlap by one element, so that the second ends at the last element that is wanted.
  Reg every_other(const Reg& from, DType dtype, const Reg& mask) {
    const int lanes = kernel_.lanes;
    std::vector<int> picks;
    std::array<std::vector<int>, 2> needed;  // by load and element: the lane whose mask it takes
    for (int i = 0; i < lanes; ++i) {
      picks.push_back(2 * i + (2 * i < lanes ? 0 : 1));
      needed[0].push_back((i + 1) / 2);
      needed[1].push_back((i + lanes) / 2);
    }
    const auto half = [&](int which) {
      return read(advance(from, dtype, integer(which == 0 ? 0 : lanes - 1)), dtype, lanes,
                  mask ? w_.shuffle(mask, mask, needed.at(which)) : mask);
    };
    const Reg first = half(0);
    return w_.shuffle(first, half(1), picks);
  }

  void store(const Kernel::Store& store, const Scope& scope) {
    const DType dtype = kernel_.body[store.instruction].dtype;
    const int lanes = lane_stride(store.pattern) == kZeroStride ? 1 : kernel_.lanes;
    const Reg to = address(arguments_[store.argument], dtype, store.pattern, scope);
    write(to, dtype, w_.splat(scope.values[store.instruction], lanes), scope.mask);
  }

  Reg read(const Reg& from, DType dtype, int lanes, const Reg& mask) {
    const Reg x = w_.load(from, memory_element(dtype), lanes, mask);
    return dtype == DType::Bool ? w_.compare("icmp ne", x, integer(0, "i8")) : x;
  }

  void write(const Reg& to, DType dtype, const Reg& value, const Reg& mask) {
    w_.store(to, w_.cast("zext", value, memory_element(dtype)), mask);
  }

  Writer& w_;
  const Kernel& kernel_;
  const Target& target_;
  Stages plan_;
  std::vector<Reg> arguments_;
  std::vector<Reg> bounds_;
};

}  // namespace

void emit_kernel(Writer& w, const Kernel& kernel, std::string_view name, const Target& target) {
  KernelEmitter(w, kernel, target).run(name);
}

}  // namespace tarry::cpu
