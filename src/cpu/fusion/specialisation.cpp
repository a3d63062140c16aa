#include "cpu/fusion/specialisation.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

namespace tarry::cpu {
namespace {

// Compiling again pays only for a launch of this many vector instructions, and only if it removes
// this many loads and multiplications from the loop.
constexpr int64_t kLongLoop = 500'000;
constexpr size_t kMinSavings = 3;

using Scalars = std::span<const runtime::RuntimeScalar>;

// Makes constants of the scalars that are 1. LLVM then turns fused multiply-adds into additions,
// for which some processors have units of their own.
void fix_ones(Specialisation& specialisation, const Launch& launch, Scalars runtime_scalars) {
  constexpr auto kOne = std::bit_cast<int64_t>(1.0);
  for (Instruction& instruction : specialisation.kernel.body) {
    const auto found =
        std::ranges::find(launch.scalars, instruction.argument, &Launch::Scalar::argument);
    if (found == launch.scalars.end() || instruction.dtype != ir::DType::F64 ||
        runtime_scalars[found->scalar] != kOne)
      continue;
    specialisation.guards.values.emplace_back(instruction.argument, kOne);
    instruction = {.prim = ir::Prim::Constant, .dtype = ir::DType::F64, .constant = kOne};
  }
}

// Removes each load that has the same address and strides as an earlier one.
void merge_loads(Specialisation& specialisation, const Launch& launch, Scalars runtime_scalars) {
  std::vector<Instruction> body;
  std::vector<int> new_id;
  std::map<std::tuple<ir::ValueId, int, int64_t>, int> loads;  // by value, pattern and offset
  for (Instruction instruction : specialisation.kernel.body) {
    if (instruction.kind == Term::Load) {
      const Launch::Pointer& p =
          *std::ranges::find(launch.pointers, instruction.argument, &Launch::Pointer::argument);
      const int64_t shift = shift_in(runtime_scalars, p.shift_scalar) * p.element_bytes;
      const auto [first, added] = loads.try_emplace(
          {p.value, instruction.pattern, launch.arguments[p.argument] + shift}, body.size());
      if (!added) {
        specialisation.guards.equal.emplace_back(body[first->second].argument, p.argument);
        new_id.push_back(first->second);
        continue;
      }
    }
    for (int& operand : instruction.operands) operand = operand < 0 ? operand : new_id[operand];
    new_id.push_back(static_cast<int>(body.size()));
    body.push_back(instruction);
  }
  specialisation.kernel.body = std::move(body);
  for (Kernel::Store& store : specialisation.kernel.stores)
    store.instruction = new_id[store.instruction];
}

}  // namespace

bool Specialisation::Guards::hold(std::span<const int64_t> arguments) const {
  return std::ranges::all_of(equal,
                             [&](auto p) { return arguments[p.first] == arguments[p.second]; }) &&
         std::ranges::all_of(values, [&](auto p) { return arguments[p.first] == p.second; });
}

std::optional<Specialisation> Specialisation::find(const Kernel& kernel, const Launch& launch,
                                                   Scalars runtime_scalars) {
  if (launch.work < kLongLoop) return std::nullopt;
  Specialisation specialisation{kernel};
  fix_ones(specialisation, launch, runtime_scalars);
  merge_loads(specialisation, launch, runtime_scalars);
  const size_t savings = specialisation.guards.equal.size() + specialisation.guards.values.size();
  if (savings < kMinSavings) return std::nullopt;
  return specialisation;
}

}  // namespace tarry::cpu
