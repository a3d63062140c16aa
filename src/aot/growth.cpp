#include "aot/growth.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/choices.h"

namespace tarry::aot {
namespace {

using Point = SizeSpace::Point;

constexpr int64_t kLeastGeneralSize = 2;

// How far a region may grow from its start.
struct Reach {
  double factor;
  bool spans_remainders;
};

// Each is tried if the one before fails.
constexpr std::array<Reach, 4> kReaches{{{0x1p48, true}, {4, true}, {0x1p48, false}, {1.25, true}}};
constexpr int kNeighbours = 3;
// A polynomial of degree 2 that has one remainder at this many consecutive sizes has it at all.
constexpr size_t kConsecutive = 3;
constexpr int kCandidates = 512;
// A linear relation of the atoms that fails within a region must fail at this many of its plans.
constexpr size_t kWitnesses = 3;
// This many random points in a row must be predicted.
constexpr int kHeldOut = 5;
constexpr int kMostChecks = 48;
// A region of this many points is checked at them all, and so is a symbol of this many sizes.
constexpr size_t kFewPoints = 16;

// The affine combinations of some vectors. It works modulo a prime, so that nothing overflows.
class AffineSpan {
 public:
  // Returns whether the vector was outside.
  bool add(std::vector<int64_t> vector) {
    vector.push_back(1);
    for (int64_t& x : vector) x %= kPrime;
    for (const std::vector<int64_t>& row : rows_) {
      const size_t pivot = pivot_of(row);
      const int64_t factor = vector[pivot];
      for (size_t i = 0; i < vector.size(); ++i)
        vector[i] = (vector[i] * row[pivot] - row[i] * factor) % kPrime;
    }
    if (pivot_of(vector) == vector.size()) return false;
    rows_.push_back(std::move(vector));
    return true;
  }

 private:
  static constexpr int64_t kPrime = INT32_MAX;

  static size_t pivot_of(const std::vector<int64_t>& row) {
    return std::ranges::find_if(row, std::identity()) - row.begin();
  }

  std::vector<std::vector<int64_t>> rows_;
};

class Growth {
 public:
  Growth(const SizeSpace& space, const Planner& plan, const Point& start, Reach reach,
         std::mt19937_64& random)
      : space_(space),
        plan_(plan),
        start_(start),
        random_(random),
        limits_(limits_for(space, start, reach.factor)),
        spans_remainders_(reach.spans_remainders),
        box_(space.box_of(start)),
        fit_(space.factors(), start.sizes, first_plan()) {
    verdicts_[start.sizes] = Fit::Predicted;
  }

  std::optional<Region> run() && {
    for (size_t i = 0; i < limits_.size(); ++i) try_neighbours(i);
    try_remainders();
    for (const int direction : {-1, 1}) {
      for (size_t i = 0; i < limits_.size(); ++i) extend(i, direction);
    }
    if (!holds_at_consecutive_sizes() || !holds_at_the_corners() || !holds_where_atoms_differ() ||
        !holds_within())
      return {};
    return Region{std::move(box_), std::move(fit_)};
  }

 private:
  static Box limits_for(const SizeSpace& space, const Point& start, double reach) {
    Box limits = space.whole();
    for (size_t i = 0; i < limits.size(); ++i) {
      const auto size = static_cast<double>(start.sizes[i]);
      const double own = size < kLeastGeneralSize ? 1 : reach;
      const auto least =
          std::max(static_cast<int64_t>(size / own), std::min(start.sizes[i], kLeastGeneralSize));
      limits[i].least = std::max(limits[i].least, least);
      limits[i].most =
          static_cast<int64_t>(std::min(static_cast<double>(limits[i].most), size * own));
    }
    return limits;
  }

  compiled::ArchiveWriter first_plan() {
    // A plan that serves one point is made as the device would make it.
    if (std::ranges::all_of(limits_, [](const auto& x) { return x.least == x.most; }))
      return plan_(start_.sizes);
    const ir::Choices::Scope scope(choices_);
    return plan_(start_.sizes);
  }

  Fit::Verdict check(const Point& point) {
    const auto [entry, is_new] = verdicts_.try_emplace(point.sizes, Fit::OtherStructure);
    if (!is_new) return entry->second;
    try {
      const ir::Choices::Scope scope(choices_);
      entry->second = fit_.add(point.sizes, plan_(point.sizes));
    } catch (const ir::Choices::Diverged&) {
      return entry->second;
    }
    if (entry->second <= Fit::Refitted) {
      for (size_t c = 0; c < box_.size(); ++c) include(c, point.coordinates[c]);
    }
    return entry->second;
  }
  bool takes(const Point& point) {
    return contains(limits_, point) && !point.is_too_large &&
           (spans_remainders_ || contains(box_, point, limits_.size())) &&
           check(point) <= Fit::Refitted;
  }
  void include(size_t coordinate, int64_t value) {
    box_[coordinate].least = std::min(box_[coordinate].least, value);
    box_[coordinate].most = std::max(box_[coordinate].most, value);
  }

  Box neighbourhood() const {
    Box near = limits_;
    for (size_t i = 0; i < near.size(); ++i) {
      const int64_t size = start_.sizes[i];
      const int64_t spread = std::max({size / 3, space_.largest_divisor, int64_t{kNeighbours}});
      near[i].least = std::max(near[i].least, size - std::min(spread, size / 2 + 1));
      near[i].most = std::min(near[i].most, size + spread);
    }
    return near;
  }

  // A symbol along which no neighbour is like the start keeps its size.
  void try_neighbours(size_t symbol) {
    Box line = space_.box_of(start_);
    line[symbol] = neighbourhood()[symbol];
    int taken = 0;
    int tried = 0;
    for (int i = 0; i < kCandidates && taken < kNeighbours && tried < taken + 2 * kNeighbours;
         ++i) {
      const Point point = space_.scatter(start_, line, random_);
      if (verdicts_.contains(point.sizes)) continue;
      ++tried;
      taken += takes(point) ? 1 : 0;
    }
    // If the start has a rare remainder, random neighbours seldom share it.
    for (Sizes next = start_.sizes; taken == 0 && tried < 3 * kNeighbours; ++tried) {
      ++next[symbol];
      const std::optional<Point> point = space_.settle(next, symbol, 1, &box_);
      if (!point) break;
      next = point->sizes;
      taken += takes(*point) ? 1 : 0;
    }
    if (taken == 0) limits_[symbol] = box_[symbol];
  }

  // Extends each coordinate that is no symbol, by the point that leaves the box in the fewest
  // others.
  void try_remainders() {
    if (box_.size() == limits_.size()) return;
    std::vector<Point> candidates;
    for (int i = 0; i < kCandidates; ++i)
      candidates.push_back(space_.scatter(start_, neighbourhood(), random_));
    const auto strays = [&](const Point& point) {
      int count = 0;
      for (size_t c = limits_.size(); c < box_.size(); ++c)
        count +=
            point.coordinates[c] < box_[c].least || point.coordinates[c] > box_[c].most ? 1 : 0;
      return count;
    };
    for (size_t c = limits_.size(); c < box_.size(); ++c) {
      for (const int direction : {-1, 1}) {
        std::ranges::stable_sort(candidates, {}, [&](const Point& point) {
          return std::pair(-direction * static_cast<double>(point.coordinates[c]), strays(point));
        });
        std::set<int64_t> refused;
        for (const Point& point : candidates) {
          const int64_t value = point.coordinates[c];
          if (refused.size() == 2 || (value >= box_[c].least && value <= box_[c].most)) break;
          if (value != SizeSpace::kUndefined && !refused.contains(value) && !takes(point))
            refused.insert(value);
        }
      }
    }
  }

  // Whether the box has grown to `size` along the symbol, or as near to it as there is a point.
  bool reaches(size_t symbol, int direction, int64_t size) {
    const int64_t before = direction < 0 ? box_[symbol].least : box_[symbol].most;
    // A condition such as `a + b <= 64` lets one size be largest only while the others are small,
    // and one such as `a < b` only while they are large.
    Sizes small = start_.sizes;
    Sizes large = start_.sizes;
    for (size_t i = 0; i < small.size(); ++i) {
      small[i] = box_[i].least;
      large[i] = std::clamp(size + large[i], large[i], limits_[i].most);
    }
    std::optional<Point> best;
    for (Sizes sizes : {start_.sizes, small, large}) {
      sizes[symbol] = size;
      const std::optional<Point> point = space_.settle(sizes, symbol, -direction, &box_);
      const auto is_further = [&](int64_t than) {
        return direction * (point->sizes[symbol] - than) > 0;
      };
      if (point && is_further(best ? best->sizes[symbol] : before)) best = point;
    }
    return best && takes(*best);
  }

  void extend(size_t symbol, int direction) {
    const int64_t end = direction < 0 ? limits_[symbol].least : limits_[symbol].most;
    const auto reached = [&] { return direction < 0 ? box_[symbol].least : box_[symbol].most; };
    int64_t refused = direction > 0 ? largest_that_fits(start_.sizes, symbol, end) : end;
    if (reached() == end) return;
    if (reaches(symbol, direction, refused)) {
      // No run can be given the sizes beyond that one.
      if (refused != end) include(symbol, end);
      return;
    }
    // The ends of a range are often special, as where a slice takes the whole of a table.
    for (int i = 0; i < 2 && direction * (refused - reached()) > 1; ++i) {
      refused -= direction;
      if (reaches(symbol, direction, refused)) return;
    }
    while (direction * (refused - reached()) > 1) {
      const auto [low, high] = std::minmax({refused, reached()});
      const auto middle =
          high > 4 * low
              ? std::llround(std::sqrt(static_cast<double>(low) * static_cast<double>(high)))
              : low + (high - low) / 2;
      if (!reaches(symbol, direction, middle)) refused = middle;
    }
  }

  int64_t largest_that_fits(Sizes sizes, size_t symbol, int64_t most) const {
    int64_t fits = sizes[symbol];
    for (int64_t beyond = most + 1; beyond - fits > 1;) {
      sizes[symbol] = fits + (beyond - fits) / 2;
      (space_.at(sizes).is_too_large ? beyond : fits) = sizes[symbol];
    }
    return fits;
  }

  // The symbols that have several sizes in the box.
  std::vector<size_t> varying() const {
    std::vector<size_t> symbols;
    for (size_t i = 0; i < limits_.size(); ++i) {
      if (box_[i].least < box_[i].most) symbols.push_back(i);
    }
    return symbols;
  }

  std::optional<Point> next_in_box(Sizes sizes, size_t symbol, int direction) const {
    sizes[symbol] += direction;
    const std::optional<Point> point = space_.settle(std::move(sizes), symbol, direction, &box_);
    return point && contains(box_, *point) ? point : std::nullopt;
  }

  // The start and the sizes next to it. They are all of the symbol's, if it has few.
  std::vector<Point> line_along(size_t symbol) const {
    std::vector<Point> line{start_};
    for (const int direction : {1, -1}) {
      std::optional<Point> point = start_;
      while (line.size() <= kFewPoints && (point = next_in_box(point->sizes, symbol, direction)))
        line.push_back(*point);
    }
    return line;
  }

  bool holds_at_consecutive_sizes() {
    Point diagonal = start_;
    for (const size_t symbol : varying()) {
      std::vector<Point> line = line_along(symbol);
      if (line.size() > kFewPoints) {
        line.resize(kConsecutive);
        long_symbols_.push_back(symbol);
      }
      const auto holds = [&](const Point& point) { return point.is_too_large || takes(point); };
      if (!std::ranges::all_of(line, holds)) return false;
      // A product of two multiples of a number stays one until both have changed.
      std::optional<Point> moved = next_in_box(diagonal.sizes, symbol, 1);
      if (!moved) moved = next_in_box(diagonal.sizes, symbol, -1);
      diagonal = moved.value_or(diagonal);
    }
    return diagonal.is_too_large || takes(diagonal);
  }

  bool holds_at_the_corners() {
    const std::vector<size_t> symbols = varying();
    for (size_t corner = 0; corner < size_t{1} << symbols.size(); ++corner) {
      Sizes sizes = start_.sizes;
      std::vector<int> inwards(sizes.size());
      for (size_t k = 0; k < symbols.size(); ++k) {
        const bool is_far = (corner >> k & 1) != 0;
        sizes[symbols[k]] = is_far ? box_[symbols[k]].most : box_[symbols[k]].least;
        inwards[symbols[k]] = is_far ? -1 : 1;
      }
      if (!holds_at_corner(std::move(sizes), inwards)) return false;
    }
    return true;
  }

  bool holds_at_corner(Sizes sizes, const std::vector<int>& inwards) {
    while (space_.at(sizes).is_too_large) {
      size_t widest = 0;
      for (size_t i = 0; i < sizes.size(); ++i)
        widest = sizes[i] - box_[i].least > sizes[widest] - box_[widest].least ? i : widest;
      if (sizes[widest] == box_[widest].least) return true;
      sizes[widest] = std::max(sizes[widest] / 2, box_[widest].least);
    }
    // The conditions or the remainders may leave out the corner itself.
    std::optional<Point> corner;
    for (int i = 0; i < kCandidates && !corner; ++i) {
      Sizes near = sizes;
      for (size_t s = 0; s < near.size(); ++s)
        near[s] += inwards[s] * static_cast<int64_t>(random_() % (1 + i / kNeighbours));
      const Point point = space_.at(near);
      if (point.is_valid && !point.is_too_large && contains(box_, point)) corner = point;
    }
    if (!corner || takes(*corner)) return true;
    // Sizes at like ends of their ranges are often equal, which alone may give another plan.
    const Sizes tied = corner->sizes;
    for (size_t i = 0; i < sizes.size(); ++i) {
      for (size_t j = 0; j < i && corner; ++j) {
        if (inwards[i] != 0 && inwards[i] == inwards[j] && corner->sizes[i] == corner->sizes[j])
          corner = next_in_box(corner->sizes, i, inwards[i]);
      }
    }
    return corner && corner->sizes != tied && takes(*corner);
  }

  // Atoms such as `a` and `a % b` may be equal in most of a box. No plan there tells which of them
  // a formula needs, and one plan elsewhere is fitted by many a wrong formula.
  bool holds_where_atoms_differ() {
    std::array<AffineSpan, kWitnesses> spans;
    const auto add = [](std::span<AffineSpan> spans, const Point& point) {
      return std::ranges::any_of(spans, [&](AffineSpan& span) { return span.add(point.atoms); });
    };
    for (const Sizes& sizes : fit_.sizes()) add(spans, space_.at(sizes));
    std::vector<Point> refused;
    for (int i = 0; i < kCandidates && refused.size() < kNeighbours; ++i) {
      const Point point = space_.scatter(start_, box_, random_);
      std::array<AffineSpan, kWitnesses> wider = spans;
      if (!contains(box_, point) || verdicts_.contains(point.sizes) || !add(wider, point)) continue;
      if (takes(point)) {
        spans = std::move(wider);
      } else {
        refused.push_back(point);
      }
    }
    return std::ranges::none_of(refused, [&](const Point& point) { return add(spans, point); });
  }

  // A formula is put to the test only by sizes that it was not fitted to.
  bool has_new_sizes(const Point& point) const {
    return std::ranges::none_of(fit_.sizes(), [&](const Sizes& known) {
      return std::ranges::any_of(long_symbols_,
                                 [&](size_t i) { return known[i] == point.sizes[i]; });
    });
  }

  bool holds_within() {
    const bool is_small = count_of_sizes(std::span(box_).first(limits_.size())) <= kFewPoints;
    for (const auto& [sizes, verdict] : verdicts_) {
      const bool is_fatal =
          verdict == Fit::NoFormula || (is_small && verdict == Fit::OtherStructure);
      if (is_fatal && contains(box_, space_.at(sizes))) return false;
    }
    int checked = 0;
    int refused = 0;
    int in_a_row = 0;
    for (int i = 0; i < kCandidates && (is_small || in_a_row < kHeldOut); ++i) {
      const Point point = space_.scatter(start_, box_, random_);
      if (!contains(box_, point) || verdicts_.contains(point.sizes) || !has_new_sizes(point))
        continue;
      const Fit::Verdict verdict = check(point);
      in_a_row = verdict == Fit::Predicted ? in_a_row + 1 : verdict == Fit::Refitted ? 0 : in_a_row;
      refused += verdict == Fit::OtherStructure ? 1 : 0;
      ++checked;
      if (verdict == Fit::NoFormula || checked > kMostChecks ||
          refused > (is_small ? 0 : 2 + checked / 4))
        return false;
    }
    return true;
  }

  const SizeSpace& space_;
  const Planner& plan_;
  const Point& start_;
  std::mt19937_64& random_;
  Box limits_;  // by symbol
  bool spans_remainders_;
  Box box_;
  std::vector<size_t> long_symbols_;  // which have too many sizes to check them all
  ir::Choices choices_;
  Fit fit_;
  std::map<Sizes, Fit::Verdict> verdicts_;
};

}  // namespace

Region grow_region(const SizeSpace& space, const Planner& plan, const Point& start,
                   std::mt19937_64& random) {
  for (const Reach reach : kReaches) {
    if (std::optional<Region> region = Growth(space, plan, start, reach, random).run())
      return *std::move(region);
  }
  return Growth(space, plan, start, {1, false}, random).run().value();
}

}  // namespace tarry::aot
