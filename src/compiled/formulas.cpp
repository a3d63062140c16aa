#include "compiled/formulas.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace tarry::compiled {
namespace {

using Values = std::span<const Value>;

double real(const Value& x) {
  const std::optional<int64_t> integer = integer_of(x);
  return integer ? static_cast<double>(*integer) : std::get<double>(x);
}

Value finite(double x) { return std::isfinite(x) ? Value(x) : Value(); }
Value truth(bool x) { return int64_t{x}; }
Value whole(double x) { return std::abs(x) < 0x1p63 ? Value(static_cast<int64_t>(x)) : Value(); }
__extension__ using Wide = __int128;
Value narrowed(Wide x) {
  return x == static_cast<int64_t>(x) ? Value(static_cast<int64_t>(x)) : Value();
}

// Calls `op` on two wide integers, or else on two doubles.
template <class Op>
Value arithmetic(const Value& a, const Value& b, const Op& op) {
  if (a.index() == 0 || b.index() == 0) return {};
  if (integer_of(a) && integer_of(b))
    return narrowed(op(Wide{*integer_of(a)}, Wide{*integer_of(b)}));
  return finite(op(real(a), real(b)));
}

template <class Op>
Value fold(Values x) {
  Value total = x[0];
  for (const Value& next : x.subspan(1)) total = arithmetic(total, next, Op());
  return total;
}

template <class Op>
Value compare(Values x) {
  return truth(integer_of(x[0]) && integer_of(x[1]) ? Op()(*integer_of(x[0]), *integer_of(x[1]))
                                                    : Op()(real(x[0]), real(x[1])));
}

template <class Op>
Value bitwise(Values x) {
  return integer_of(x[0]) && integer_of(x[1]) ? Op()(*integer_of(x[0]), *integer_of(x[1]))
                                              : Value();
}

template <double (*kFunction)(double)>
Value of_real(Values x) {
  return finite(kFunction(real(x[0])));
}

template <double (*kFunction)(double)>
Value rounded(Values x) {
  return integer_of(x[0]) ? x[0] : whole(kFunction(real(x[0])));
}

struct Least {
  auto operator()(auto a, auto b) const { return std::min(a, b); }
};
struct Greatest {
  auto operator()(auto a, auto b) const { return std::max(a, b); }
};
struct FloorDivision {
  Wide operator()(Wide a, Wide b) const { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
  double operator()(double a, double b) const { return std::floor(a / b); }
};
struct Remainder {
  auto operator()(auto a, auto b) const { return a - b * FloorDivision()(a, b); }
};

template <class Op>
Value divide(Values x) {
  return real(x[1]) == 0 ? Value() : fold<Op>(x);
}

Value integer_power(Values x) {
  constexpr int64_t kMaxExponent = 64;
  const std::optional<int64_t> exponent = integer_of(x[1]);
  if (!exponent || *exponent < 0) return finite(std::pow(real(x[0]), real(x[1])));
  Value total = int64_t{1};
  for (int64_t i = std::min(*exponent, kMaxExponent); i > 0; --i)
    total = arithmetic(total, x[0], std::multiplies());
  return total;
}

Value round_to_digits(Values x) {
  if (x.size() == 1) return rounded<std::nearbyint>(x);
  const double scale = std::pow(10, real(x[1]));
  return finite(std::nearbyint(real(x[0]) * scale) / scale);
}

bool is_true(const Value& x) { return real(x) != 0; }

struct Row {
  Value (*function)(Values);
  size_t least_operands;
};

const std::map<std::string_view, Row>& functions() {
  static const std::map<std::string_view, Row> rows{
      {"Add", {fold<std::plus<>>, 1}},
      {"Mul", {fold<std::multiplies<>>, 1}},
      {"sub", {fold<std::minus<>>, 2}},
      {"Min", {fold<Least>, 1}},
      {"Max", {fold<Greatest>, 1}},
      {"FloorDiv", {divide<FloorDivision>, 2}},
      {"Mod", {divide<Remainder>, 2}},
      {"PythonMod", {divide<Remainder>, 2}},
      {"Pow", {integer_power, 2}},
      {"neg", {[](Values x) { return arithmetic(int64_t{0}, x[0], std::minus()); }, 1}},
      {"abs",
       {[](Values x) { return real(x[0]) < 0 ? arithmetic(int64_t{0}, x[0], std::minus()) : x[0]; },
        1}},
      {"truediv", {[](Values x) { return finite(real(x[0]) / real(x[1])); }, 2}},
      {"power", {[](Values x) { return finite(std::pow(real(x[0]), real(x[1]))); }, 2}},
      {"float", {[](Values x) { return Value(real(x[0])); }, 1}},
      {"And", {[](Values x) { return truth(std::ranges::all_of(x, is_true)); }, 1}},
      {"Or", {[](Values x) { return truth(std::ranges::any_of(x, is_true)); }, 1}},
      {"Not", {[](Values x) { return truth(!is_true(x[0])); }, 1}},
      {"where", {[](Values x) { return x[is_true(x[0]) ? 1 : 2]; }, 3}},
      {"Equality", {compare<std::equal_to<>>, 2}},
      {"Unequality", {compare<std::not_equal_to<>>, 2}},
      {"StrictLessThan", {compare<std::less<>>, 2}},
      {"LessThan", {compare<std::less_equal<>>, 2}},
      {"StrictGreaterThan", {compare<std::greater<>>, 2}},
      {"GreaterThan", {compare<std::greater_equal<>>, 2}},
      {"and_", {bitwise<std::bit_and<>>, 2}},
      {"or_", {bitwise<std::bit_or<>>, 2}},
      {"xor", {bitwise<std::bit_xor<>>, 2}},
      {"ceil", {rounded<std::ceil>, 1}},
      {"floor", {rounded<std::floor>, 1}},
      {"trunc", {rounded<std::trunc>, 1}},
      {"round", {round_to_digits, 1}},
      {"sqrt", {of_real<std::sqrt>, 1}},
      {"log2", {of_real<std::log2>, 1}},
      {"sin", {of_real<std::sin>, 1}},
      {"cos", {of_real<std::cos>, 1}},
      {"tan", {of_real<std::tan>, 1}},
      {"sinh", {of_real<std::sinh>, 1}},
      {"cosh", {of_real<std::cosh>, 1}},
      {"tanh", {of_real<std::tanh>, 1}},
      {"asin", {of_real<std::asin>, 1}},
      {"acos", {of_real<std::acos>, 1}},
      {"atan", {of_real<std::atan>, 1}},
      {"float32", {[](Values x) { return finite(static_cast<float>(real(x[0]))); }, 1}},
      {"bits32",
       {[](Values x) {
          return Value(int64_t{std::bit_cast<uint32_t>(static_cast<float>(real(x[0])))});
        },
        1}},
      {"bits64", {[](Values x) { return Value(std::bit_cast<int64_t>(real(x[0]))); }, 1}},
  };
  return rows;
}

}  // namespace

Formulas::Formulas(const std::vector<Formula>& all) {
  for (const Formula& formula : all) append(formula);
}

void Formulas::append(const Formula& formula) {
  for (const FormulaId operand : formula.operands) expect_index(operand, all_, "a formula");
  const std::string& name = formula.function;
  Function function = nullptr;
  if (name != "integer" && name != "real" && name != "size") {
    const auto row = functions().find(name);
    expect(row != functions().end() && formula.operands.size() >= row->second.least_operands,
           "a formula calls an unknown function");
    function = row->second.function;
  }
  functions_.push_back(function);
  all_.push_back(formula);
}

FormulaId Formulas::add(const Formula& formula) {
  if (const auto known = numbers_.find(formula); known != numbers_.end()) return known->second;
  append(formula);
  return numbers_[formula] = static_cast<FormulaId>(all_.size()) - 1;
}

void Formulas::evaluate(std::span<const int64_t> sizes, std::vector<Value>& values) const {
  std::vector<Value> operands;
  for (size_t i = values.size(); i < all_.size(); ++i) {
    const Formula& formula = all_[i];
    if (functions_[i] != nullptr) {
      operands.clear();
      for (const FormulaId operand : formula.operands) operands.push_back(values[operand]);
      const bool are_known = std::ranges::count(operands, size_t{0}, &Value::index) == 0;
      values.push_back(are_known ? functions_[i](operands) : Value());
    } else if (formula.function == "size") {
      expect_index(formula.constant, sizes, "a dynamic size");
      values.emplace_back(sizes[formula.constant]);
    } else if (formula.function == "real") {
      values.push_back(finite(std::bit_cast<double>(formula.constant)));
    } else {
      values.emplace_back(formula.constant);
    }
  }
}

}  // namespace tarry::compiled
