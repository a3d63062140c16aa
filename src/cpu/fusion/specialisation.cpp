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

using Words = std::span<const runtime::Word>;

// Makes constants of the scalars that are 1. LLVM then turns fused multiply-adds into additions,
// for which some processors have units of their own.
void fix_ones(Specialisation& specialisation, const Launch& launch, Words words) {
  constexpr auto kOne = std::bit_cast<int64_t>(1.0);
  for (Instruction& instruction : specialisation.kernel.body) {
    const auto scalar =
        std::ranges::find(launch.scalars, instruction.argument, &Launch::Scalar::argument);
    if (scalar == launch.scalars.end() || instruction.dtype != ir::DType::F64 ||
        words[scalar->word] != kOne)
      continue;
    specialisation.guards.values.emplace_back(instruction.argument, kOne);
    instruction = {.prim = ir::Prim::Constant, .dtype = ir::DType::F64, .constant = kOne};
  }
}

// Removes each load that has the same address and strides as an earlier one.
void merge_loads(Specialisation& specialisation, const Launch& launch, Words words) {
  std::vector<Instruction> body;
  std::vector<int> new_id;
  std::map<std::tuple<ir::ValueId, int, int64_t>, int> loads;  // by value, pattern and offset
  for (Instruction instruction : specialisation.kernel.body) {
    if (instruction.kind == Term::Load) {
      const Launch::Pointer& p =
          *std::ranges::find(launch.pointers, instruction.argument, &Launch::Pointer::argument);
      const int64_t shift = shift_in(words, p.shift_word) * p.element_bytes;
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
                                                   Words words) {
  if (launch.work < kLongLoop) return std::nullopt;
  Specialisation specialisation{kernel};
  fix_ones(specialisation, launch, words);
  merge_loads(specialisation, launch, words);
  const size_t savings = specialisation.guards.equal.size() + specialisation.guards.values.size();
  if (savings < kMinSavings) return std::nullopt;
  return specialisation;
}

}  // namespace tarry::cpu
