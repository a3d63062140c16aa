// Arithmetic on a model's dynamic sizes, with Python's meanings. The functions have the names that
// bundles give them, in python/tarry/_export/conditions.py.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <variant>

#include "compiled/error.h"
#include "ir/type.h"

namespace tarry::compiled {

using FormulaId = int;

// Empty after an overflow or a division by zero. A truth value is 0 or 1.
using Value = std::variant<std::monostate, int64_t, double>;

inline std::optional<int64_t> integer_of(const Value& value) {
  const auto* const integer = std::get_if<int64_t>(&value);
  return integer != nullptr ? std::optional(*integer) : std::nullopt;
}

struct Formula {
  // Besides those of bundles: "integer", "real" and "size", for which `constant` is the value, its
  // bits or the symbol; "float32", which rounds; and "bits32" and "bits64", which give a float's
  // bits.
  std::string function;
  std::vector<FormulaId> operands;  // earlier formulas
  int64_t constant = 0;

  auto operator<=>(const Formula&) const = default;
};

// A list of formulas, in which equal ones are one.
class Formulas {
 public:
  Formulas() = default;
  explicit Formulas(const std::vector<Formula>& all);

  FormulaId add(const Formula& formula);
  FormulaId integer(int64_t value) { return add({"integer", {}, value}); }
  FormulaId size(int symbol) { return add({"size", {}, symbol}); }

  const std::vector<Formula>& all() const { return all_; }
  // Appends the values of the formulas that `values` does not have yet.
  void evaluate(std::span<const int64_t> sizes, std::vector<Value>& values) const;
  std::vector<Value> at(std::span<const int64_t> sizes) const {
    std::vector<Value> values;
    evaluate(sizes, values);
    return values;
  }

 private:
  using Function = Value (*)(std::span<const Value>);

  void append(const Formula& formula);

  std::vector<Formula> all_;
  std::vector<Function> functions_;  // null for those that have no operands
  std::map<Formula, FormulaId> numbers_;
};

}  // namespace tarry::compiled
