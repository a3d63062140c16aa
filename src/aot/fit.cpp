#include "aot/fit.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "ir/hash.h"

namespace tarry::aot {
namespace {

using compiled::FormulaId;
using compiled::integer_of;
using compiled::Value;
using Column = std::vector<int64_t>;  // a number in each plan
__extension__ using Wide = __int128;

// The bits of any float that a size could give are at least this.
constexpr int64_t kLeastFloatBits = int64_t{1} << 28;
constexpr double kFloatTolerance = 1e-6;
constexpr size_t kMaxTerms = 3;
// Sums of three terms are sought among only this many.
constexpr size_t kFewTerms = 32;

// Some random sums of a column's changes from its first plan, modulo 2^64.
using Sketch = std::array<uint64_t, kMaxTerms + 1>;

Sketch sketch_of(const Column& column) {
  Sketch sketch{};
  for (size_t i = 0; i < sketch.size(); ++i) {
    for (size_t k = 0; k < column.size(); ++k)
      sketch[i] += mix(mix(1, i), k) * (static_cast<uint64_t>(column[k]) - column[0]);
  }
  return sketch;
}

struct Term {
  FormulaId formula;
  Column column;
  Sketch sketch = sketch_of(column);
};

// It is 0 if one term is a sum of multiples of the others, so most that are not cost only this.
uint64_t determinant(std::span<const Term*> terms) {
  if (terms.size() == 1) return terms[0]->sketch[0];
  uint64_t total = 0;
  for (size_t j = 0; j < terms.size(); ++j) {
    std::swap(terms[0], terms[j]);
    const uint64_t part = terms[0]->sketch[terms.size() - 1] * determinant(terms.subspan(1));
    total += j == 0 ? part : -part;
    std::swap(terms[0], terms[j]);
  }
  return total;
}

bool is_constant(const Column& x) { return std::ranges::count(x, x[0]) == std::ssize(x); }

double magnitude(const Column& x) {
  double total = 0;
  for (const int64_t value : x) total += std::log1p(std::abs(static_cast<double>(value)));
  return total;
}

std::optional<Column> quotient(Column x, const Column& by) {
  for (size_t k = 0; k < x.size(); ++k) {
    if (by[k] <= 0 || x[k] % by[k] != 0) return {};
    x[k] /= by[k];
  }
  return x;
}

// The integers by which to multiply `terms`, and then a constant, so that they add up to `wanted`.
// Gaussian elimination in floats suggests them, and integers check them.
std::optional<Column> coefficients(std::span<const Term* const> terms, const Column& wanted) {
  const size_t count = terms.size();
  std::vector<std::array<long double, kMaxTerms + 1>> rows(wanted.size() - 1);
  if (rows.size() < count) return {};
  for (size_t k = 0; k < rows.size(); ++k) {
    for (size_t j = 0; j <= count; ++j) {
      const Column& column = j < count ? terms[j]->column : wanted;
      rows[k][j] = static_cast<long double>(column[k + 1]) - static_cast<long double>(column[0]);
    }
  }
  for (size_t j = 0; j < count; ++j) {
    const auto size = [j](const auto& row) { return std::abs(row[j]); };
    std::swap(rows[j], *std::ranges::max_element(std::span(rows).subspan(j), {}, size));
    if (rows[j][j] == 0) return {};
    for (size_t k = 0; k < rows.size(); ++k) {
      const long double ratio = k == j ? 0 : rows[k][j] / rows[j][j];
      for (size_t i = j; i <= count; ++i) rows[k][i] -= ratio * rows[j][i];
    }
  }
  Column found;
  for (size_t j = 0; j < count; ++j) {
    const long double x = rows[j][count] / rows[j][j];
    if (!(std::abs(x) < 0x1p60L)) return {};
    found.push_back(std::llround(x));
  }
  const auto rest = [&](size_t k) {
    Wide left = wanted[k];
    for (size_t j = 0; j < count; ++j) left -= Wide{found[j]} * terms[j]->column[k];
    return left;
  };
  for (size_t k = 0; k < wanted.size(); ++k) {
    if (rest(k) != static_cast<int64_t>(rest(0))) return {};
  }
  found.push_back(static_cast<int64_t>(rest(0)));
  return found;
}

class Search {
 public:
  Search(const Factors& factors, const std::vector<Sizes>& sizes)
      : formulas(factors.formulas), given_(factors), sizes_(sizes), values_(sizes.size()) {
    for (const FormulaId atom : factors.atoms) learn(atom, factors_);
    const std::vector<Term> atoms = terms_ = factors_;
    for (size_t i = 0; i < atoms.size(); ++i) {
      for (size_t j = 0; j <= i; ++j)
        learn(formulas.add({"Mul", {atoms[j].formula, atoms[i].formula}}), terms_);
    }
    for (const FormulaId factor : factors.all) learn_factor(factor);
  }

  std::optional<FormulaId> find(const Column& column) {
    const auto is_small = [](int64_t x) { return x > -kLeastFloatBits && x < kLeastFloatBits; };
    std::optional<FormulaId> found;
    if (std::ranges::none_of(column, is_small)) found = as_float_bits(column);
    if (!found) found = as_integer(column);
    // A formula could overflow on its way to the right number.
    return found && column_of(*found) == column ? found : std::nullopt;
  }

  compiled::Formulas formulas;

 private:
  // Gives the formula of a float's bits, if they are those that are sought.
  using IfRight = std::function<std::optional<FormulaId>(FormulaId value)>;

  std::optional<Column> column_of(FormulaId formula) {
    Column column;
    for (size_t k = 0; k < sizes_.size(); ++k) {
      formulas.evaluate(sizes_[k], values_[k]);
      const std::optional<int64_t> value = integer_of(values_[k][formula]);
      if (!value) return {};
      column.push_back(*value);
    }
    return column;
  }

  void learn(FormulaId formula, std::vector<Term>& known) {
    std::optional<Column> column = column_of(formula);
    if (column && !is_constant(*column) && std::ranges::count(known, *column, &Term::column) == 0)
      known.push_back({formula, *std::move(column)});
  }

  void learn_factor(FormulaId formula) {
    learn(formula, factors_);
    learn(formula, terms_);
  }

  std::optional<FormulaId> sum_of(std::vector<const Term*>& chosen, size_t first, size_t count,
                                  const Term& wanted) {
    if (chosen.size() == count) {
      chosen.push_back(&wanted);
      const bool may_add_up = determinant(chosen) == 0;
      chosen.pop_back();
      if (!may_add_up) return {};
      const std::optional<Column> found = coefficients(chosen, wanted.column);
      if (!found) return {};
      compiled::Formula sum{"Add", {formulas.integer(found->back())}};
      for (size_t j = 0; j < count; ++j)
        sum.operands.push_back(
            formulas.add({"Mul", {formulas.integer((*found)[j]), chosen[j]->formula}}));
      return formulas.add(sum);
    }
    const size_t end = count < kMaxTerms ? terms_.size() : std::min(terms_.size(), kFewTerms);
    for (size_t i = first; i < end; ++i) {
      chosen.push_back(&terms_[i]);
      if (const std::optional<FormulaId> found = sum_of(chosen, i + 1, count, wanted)) return found;
      chosen.pop_back();
    }
    return {};
  }

  // A sum that is found, such as a padded width, may be a factor of larger numbers.
  std::optional<FormulaId> as_sum(Column column) {
    int64_t divisor = 0;
    for (const int64_t x : column) divisor = x == INT64_MIN ? 1 : std::gcd(divisor, x);
    if (is_constant(column)) return formulas.integer(column[0]);
    for (const int64_t scale : {divisor, int64_t{1}}) {
      const Term reduced{-1, quotient(column, Column(column.size(), scale)).value()};
      for (size_t count = 1; count <= kMaxTerms; ++count) {
        std::vector<const Term*> chosen;
        const std::optional<FormulaId> sum = sum_of(chosen, 0, count, reduced);
        if (!sum) continue;
        learn_factor(*sum);
        return formulas.add({"Mul", {formulas.integer(scale), *sum}});
      }
      if (divisor == 1) break;
    }
    return {};
  }

  std::optional<FormulaId> as_integer(const Column& column) {
    compiled::Formula product{"Mul"};
    Column rest = column;
    for (size_t i = 0; i < factors_.size() && !is_constant(rest);) {
      std::optional<Column> divided = quotient(rest, factors_[i].column);
      if (divided && *divided != rest) {
        rest = *std::move(divided);
        product.operands.push_back(factors_[i].formula);
      } else {
        ++i;
      }
    }
    const std::optional<FormulaId> last = as_sum(rest);
    if (!last) return product.operands.empty() ? std::nullopt : as_sum(column);
    product.operands.push_back(*last);
    return formulas.add(product);
  }

  // A float that the graph computes from sizes, or one that a lowering does.
  std::optional<FormulaId> as_float_bits(const Column& column) {
    const bool is_single =
        std::ranges::all_of(column, [](int64_t x) { return x == (x & UINT32_MAX); });
    const IfRight if_right = [&](FormulaId value) -> std::optional<FormulaId> {
      const FormulaId bits = formulas.add({is_single ? "bits32" : "bits64", {value}});
      if (column_of(bits) == column) return bits;
      // A constant of float32 is held as a double.
      const FormulaId widened = formulas.add({"bits64", {formulas.add({"float32", {value}})}});
      return column_of(widened) == column ? std::optional(widened) : std::nullopt;
    };
    for (const FormulaId known : given_.all) {
      for (const FormulaId value :
           {known, reciprocal(known), reciprocal(formulas.add({"sqrt", {known}}))}) {
        if (const std::optional<FormulaId> found = if_right(value)) return found;
      }
    }
    std::vector<double> values;
    for (const int64_t bits : column) {
      values.push_back(is_single ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                                 : std::bit_cast<double>(bits));
    }
    const std::optional<FormulaId> ratio = as_ratio(values, if_right);
    return ratio ? ratio : as_count(values, if_right);
  }

  FormulaId reciprocal(FormulaId x) { return formulas.add({"truediv", {formulas.integer(1), x}}); }

  // Such as the scale of a resized image. Each side is a factor, one less than that, or a constant.
  std::optional<FormulaId> as_ratio(const std::vector<double>& values, const IfRight& if_right) {
    std::vector<Term> sides = factors_;
    for (Term less : factors_) {
      for (int64_t& x : less.column) --x;
      sides.push_back({formulas.add({"sub", {less.formula, formulas.integer(1)}}), less.column});
    }
    const auto try_ratio = [&](const Term& a, const Term& b) -> std::optional<FormulaId> {
      for (size_t k = 0; k < values.size(); ++k) {
        const double ratio = static_cast<double>(a.column[k]) / static_cast<double>(b.column[k]);
        if (!(std::abs(ratio / values[k] - 1) < kFloatTolerance)) return {};
      }
      const auto single = [&](const Term& x) { return formulas.add({"float32", {x.formula}}); };
      const std::optional<FormulaId> found =
          if_right(formulas.add({"truediv", {a.formula, b.formula}}));
      return found ? found : if_right(formulas.add({"truediv", {single(a), single(b)}}));
    };
    const auto constant = [&](double near) {
      const int64_t x = std::abs(near) < 0x1p62 ? std::llround(near) : 0;
      return Term{formulas.integer(x), Column(values.size(), x)};
    };
    for (const Term& side : sides) {
      const auto size = static_cast<double>(side.column[0]);
      if (const auto found = try_ratio(side, constant(size / values[0]))) return found;
      if (const auto found = try_ratio(constant(size * values[0]), side)) return found;
    }
    for (const Term& a : sides) {
      for (const Term& b : sides) {
        if (const auto found = try_ratio(a, b)) return found;
      }
    }
    return {};
  }

  // Any integer that has a formula, or its reciprocal.
  std::optional<FormulaId> as_count(const std::vector<double>& values, const IfRight& if_right) {
    for (const bool is_reciprocal : {false, true}) {
      Column counts;
      for (const double x : values) {
        const double count = is_reciprocal ? 1 / x : x;
        if (std::abs(count) >= 1 && std::abs(count) < 0x1p62) counts.push_back(std::llround(count));
      }
      if (counts.size() < values.size()) continue;
      const std::optional<FormulaId> count = as_integer(counts);
      if (!count) continue;
      if (const auto found = if_right(is_reciprocal ? reciprocal(*count) : *count)) return found;
    }
    return {};
  }

  const Factors& given_;
  const std::vector<Sizes>& sizes_;
  std::vector<std::vector<Value>> values_;  // by plan
  std::vector<Term> factors_;
  std::vector<Term> terms_;  // of sums, the simplest first
};

}  // namespace

Fit::Fit(const Factors& factors, Sizes sizes, compiled::ArchiveWriter plan)
    : factors_(&factors), first_(std::move(plan)), sizes_{std::move(sizes)}, plans_{first_.words} {}

Fit::Verdict Fit::add(const Sizes& sizes, const compiled::ArchiveWriter& plan) {
  if (plan.is_number != first_.is_number) return OtherStructure;
  for (size_t w = 0; w < plan.words.size(); ++w) {
    if (!plan.is_number[w] && plan.words[w] != first_.words[w]) return OtherStructure;
  }
  std::vector<int64_t> predicted = first_.words;
  const std::vector<Value> values = formulas_.at(sizes);
  for (const compiled::Patch& patch : patches_)
    predicted[patch.word] = integer_of(values[patch.formula]).value_or(~plan.words[patch.word]);
  sizes_.push_back(sizes);
  plans_.push_back(plan.words);
  if (predicted == plan.words) return Predicted;
  if (refit()) return Refitted;
  sizes_.pop_back();
  plans_.pop_back();
  return NoFormula;
}

// Small numbers go first, since they are the factors of large ones.
bool Fit::refit() {
  std::map<Column, std::vector<int>> words;
  Column column(plans_.size());
  for (int w = 0; w < std::ssize(first_.words); ++w) {
    if (!first_.is_number[w]) continue;
    for (size_t k = 0; k < plans_.size(); ++k) column[k] = plans_[k][w];
    if (!is_constant(column)) words[column].push_back(w);
  }
  std::vector<const Column*> columns;
  for (const auto& entry : words) columns.push_back(&entry.first);
  std::ranges::stable_sort(columns, {}, [](const Column* x) { return magnitude(*x); });

  Search search(*factors_, sizes_);
  std::vector<compiled::Patch> patches;
  for (const Column* const each : columns) {
    const std::optional<FormulaId> formula = search.find(*each);
    if (!formula) return false;
    for (const int word : words[*each]) patches.push_back({word, *formula});
  }
  // Only the formulas that are used are kept.
  compiled::Formulas used;
  std::map<FormulaId, FormulaId> new_ids;
  const auto keep = [&](const auto& self, FormulaId id) -> FormulaId {
    if (const auto known = new_ids.find(id); known != new_ids.end()) return known->second;
    compiled::Formula formula = search.formulas.all()[id];
    for (FormulaId& operand : formula.operands) operand = self(self, operand);
    return new_ids[id] = used.add(formula);
  };
  for (compiled::Patch& patch : patches) patch.formula = keep(keep, patch.formula);
  formulas_ = std::move(used);
  patches_ = std::move(patches);
  return true;
}

}  // namespace tarry::aot
