#include "cpu/codegen/routine_emitter.h"

#include "cpu/codegen/emit.h"

namespace tarry::cpu {

RoutineEmitter::RoutineEmitter(ir::DType stored, const Target& target, bool writes_code)
    : target(target),
      stored(stored),
      dtype(math_type(stored)),
      element(element_of(dtype)),
      lanes(target.vector_bytes / size_of(dtype)),
      writes_code(writes_code) {}

void RoutineEmitter::bind(const Module& module) const {
  for (size_t i = 0; i < setters_.size(); ++i) setters_[i](module.functions[i]);
}

Reg RoutineEmitter::member(size_t offset, std::string_view type) {
  Reg& known = members_[offset];
  if (known) return known;
  at_entry([&] {
    known =
        load(advance({"%arguments", "ptr"}, "i8", integer(static_cast<int64_t>(offset))), type, 1);
  });
  return known;
}

Reg RoutineEmitter::reread(size_t offset, std::string_view type) {
  const Reg place = advance({"%arguments", "ptr"}, "i8", integer(static_cast<int64_t>(offset)));
  return assign(type, 1, "load volatile ", type, ", ", place.typed());
}

void RoutineEmitter::prefetch(const Reg& address, int level) {
  call("llvm.prefetch.p0", {},
       {address, integer(0, "i32"), integer(4 - level, "i32"), integer(1, "i32")});
}

char RoutineEmitter::register_class(const Reg& x) const {
  return x.lanes == 1 ? 'r' : target.is_x86 ? 'v' : 'w';
}

Reg RoutineEmitter::opaque(const Reg& x) {
  return assign(x.element, x.lanes, "call ", x.type(), R"( asm "", "=)", register_class(x),
                R"(,0"()", x.typed(), ") nounwind readnone");
}

Reg RoutineEmitter::in_order(const Reg& x) {
  return assign(x.element, x.lanes, "call ", x.type(), R"( asm sideeffect "", "=)",
                register_class(x), R"(,0,~{memory}"()", x.typed(), ") nounwind");
}

Reg RoutineEmitter::first_lanes(const Reg& count, int width) {
  const Reg capped = cast("trunc", intrinsic("smin", {count, integer(width)}), "i32");
  return compare("icmp slt", lane_numbers(width, "i32"), capped);
}

void RoutineEmitter::for_vectors(const Reg& count, int width, const Masked& body) {
  const Reg whole = op("and", count, integer(-width));
  loop(integer(0), whole, width, [&](const Reg& i) { body(i, {}); });
  when(compare("icmp slt", whole, count),
       [&] { body(whole, first_lanes(op("sub", count, whole), width)); });
}

void RoutineEmitter::with_mask(const Reg& count, const std::function<void(const Reg&)>& body) {
  when(compare("icmp sge", count, integer(lanes)), [&] { body({}); });
  when(compare("icmp slt", count, integer(lanes)), [&] { body(first_lanes(count)); });
}

std::vector<Reg> RoutineEmitter::clamped(int count, const Reg& limit) {
  const Reg last = op("sub", limit, integer(1));
  std::vector<Reg> numbers;
  for (int i = 0; i < count; ++i) numbers.push_back(intrinsic("smin", {integer(i), last}));
  return numbers;
}

std::vector<Writer::Variable> RoutineEmitter::zeros(int count) {
  std::vector<Variable> sums;
  for (int i = 0; i < count; ++i) sums.push_back(variable(constant(0)));
  return sums;
}

void RoutineEmitter::accumulate(const Variable& sum, const Reg& a, const Reg& b) {
  set(sum, intrinsic("fmuladd", {a, b, get(sum)}));
}

}  // namespace tarry::cpu
