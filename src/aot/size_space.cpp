#include "aot/size_space.h"

#include <algorithm>
#include <cmath>

namespace tarry::aot {
namespace {

using compiled::Formula;
using compiled::FormulaId;
using compiled::integer_of;

// In elements. Sizes beyond this are never planned, since their numbers could overflow.
constexpr int64_t kLargestTensor = int64_t{1} << 44;
// With sizes below this, a formula that has no value has divided by zero, and not overflowed.
constexpr int64_t kSmallSize = 1 << 10;
constexpr int kLongestWalk = 4096;

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

}  // namespace

SizeSpace::SizeSpace(compiled::Manifest& manifest, std::span<const FormulaId> hints, Sizes example)
    : symbols(manifest.symbols), example(std::move(example)) {
  for (const Formula& formula : manifest.formulas) factors_.formulas.add(formula);
  ensure(factors_.formulas.all().size() == manifest.formulas.size(), "a formula comes twice");
  for (const compiled::Condition& condition : manifest.conditions)
    conditions_.push_back(condition.formula);
  for (int i = 0; i < std::ssize(symbols); ++i) coordinates_.push_back(factors_.formulas.size(i));
  factors_.all = factors_.atoms = coordinates_;
  std::vector<bool> is_seen(factors_.formulas.all().size());
  for (const FormulaId hint : hints) add_hint(hint, is_seen);
  manifest.formulas = factors_.formulas.all();
}

void SizeSpace::add_hint(FormulaId id, std::vector<bool>& is_seen) {
  compiled::Formulas& formulas = factors_.formulas;
  const Formula formula = formulas.all()[id];
  if (is_seen[id] || formula.operands.empty()) return;
  is_seen[id] = true;
  for (const FormulaId operand : formula.operands) add_hint(operand, is_seen);
  factors_.all.push_back(id);
  if (is_one_of(formula.function, {"Add", "Mul", "sub", "neg", "Pow"})) return;
  factors_.atoms.push_back(id);

  const auto add_coordinate = [&](const Formula& coordinate) {
    const FormulaId added = formulas.add(coordinate);
    if (std::ranges::count(coordinates_, added) == 0) coordinates_.push_back(added);
  };
  const Formula inner = formulas.all()[formula.operands[0]];
  const bool rounds =
      is_one_of(formula.function, {"ceil", "floor", "trunc"}) && inner.function == "truediv";
  if (rounds || is_one_of(formula.function, {"FloorDiv", "Mod", "PythonMod"})) {
    const std::vector<FormulaId> operands = rounds ? inner.operands : formula.operands;
    const Formula divisor = formulas.all()[operands[1]];
    if (divisor.function == "integer")
      largest_divisor = std::max(largest_divisor, divisor.constant);
    add_coordinate({"trunc", {formulas.add({"Mod", operands})}});
  } else if (is_one_of(formula.function, {"Min", "Max"})) {
    for (const FormulaId operand : formula.operands) add_coordinate({"Equality", {id, operand}});
  } else if (formula.function == "where") {
    add_coordinate({"And", {formula.operands[0]}});
  }
}

SizeSpace::Point SizeSpace::at(Sizes sizes) const {
  const std::vector<compiled::Value> values = factors_.formulas.at(sizes);
  Point point{std::move(sizes)};
  for (const FormulaId id : coordinates_)
    point.coordinates.push_back(integer_of(values[id]).value_or(kUndefined));
  for (const FormulaId id : factors_.atoms)
    point.atoms.push_back(integer_of(values[id]).value_or(0));
  point.is_valid = std::ranges::all_of(
      conditions_, [&](FormulaId id) { return integer_of(values[id]).value_or(0) != 0; });
  for (size_t i = 0; i < symbols.size(); ++i)
    point.is_valid &= point.sizes[i] >= symbols[i].least && point.sizes[i] <= symbols[i].most;
  const bool may_overflow =
      std::ranges::any_of(point.sizes, [](int64_t x) { return x >= kSmallSize; });
  point.is_too_large = std::ranges::any_of(factors_.all, [&](FormulaId id) {
    return values[id].index() == 0 ? may_overflow
                                   : integer_of(values[id]).value_or(0) > kLargestTensor;
  });
  return point;
}

std::optional<SizeSpace::Point> SizeSpace::settle(Sizes sizes, size_t symbol, int step,
                                                  const Box* box) const {
  for (int walked = 0; walked < kLongestWalk; ++walked, sizes[symbol] += step) {
    if (sizes[symbol] < symbols[symbol].least || sizes[symbol] > symbols[symbol].most) break;
    Point point = at(sizes);
    if (point.is_valid && (box == nullptr || contains(*box, point, symbols.size()))) return point;
    if (!point.is_valid && walked > largest_divisor + kSmallSize / 8) break;
  }
  return {};
}

SizeSpace::Point SizeSpace::scatter(Point point, const Box& box, std::mt19937_64& random) const {
  const size_t first = random();
  for (size_t n = 0; n < symbols.size(); ++n) {
    const size_t i = (first + n) % symbols.size();
    const auto [formula, least, most] = box[i];
    if (least == most) continue;
    // Each order of magnitude is as likely as another.
    const double share = static_cast<double>(random() >> 11) * 0x1p-53;
    const double low = static_cast<double>(least) + 1;
    const double drawn = low * std::pow((static_cast<double>(most) + 2) / low, share) - 1;
    Sizes sizes = point.sizes;
    sizes[i] = std::clamp(static_cast<int64_t>(drawn), least, most);
    const std::optional<Point> moved = settle(sizes, i, sizes[i] < point.sizes[i] ? 1 : -1);
    if (moved && !moved->is_too_large) point = *moved;
  }
  return point;
}

Box SizeSpace::box_of(const Point& point) const {
  Box box;
  for (size_t c = 0; c < coordinates_.size(); ++c)
    box.push_back({coordinates_[c], point.coordinates[c], point.coordinates[c]});
  return box;
}

Box SizeSpace::whole() const {
  Box box;
  for (size_t i = 0; i < symbols.size(); ++i)
    box.push_back({coordinates_[i], symbols[i].least, symbols[i].most});
  return box;
}

double count_of_sizes(std::span<const compiled::Bound> bounds) {
  double count = 1;
  for (const compiled::Bound& x : bounds) count *= static_cast<double>(x.most - x.least + 1);
  return count;
}

bool contains(const Box& box, const SizeSpace::Point& point, size_t first) {
  for (size_t c = first; c < box.size(); ++c) {
    if (point.coordinates[c] < box[c].least || point.coordinates[c] > box[c].most) return false;
  }
  return true;
}

}  // namespace tarry::aot
