#include "aot/regions.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/choices.h"

namespace tarry::aot {
namespace {

using Point = SizeSpace::Point;

constexpr int64_t kLeastGeneralSize = 2;
// A region starts near these unless the example is larger. They are large enough for heuristics to
// choose as they would for real work, and as primes are unlikely to equal another extent.
constexpr std::array<int64_t, compiled::kMaxSymbols> kUsualSizes{37, 43, 53, 59, 67, 71};
// The factors by which a region may reach from its start. Each is tried if the one before fails.
constexpr std::array<double, 3> kReaches{0x1p48, 4, 1.25};
constexpr int kNeighbours = 3;
constexpr int kCandidates = 512;
// This many random points in a row must be predicted.
constexpr int kHeldOut = 5;
constexpr int kMostChecks = 48;
// A region of this many points is checked at them all.
constexpr double kFewPoints = 16;
constexpr int kRandomPoints = 8192;
constexpr size_t kMaxUnusualRegions = 64;
// If this many sizes of a wide range each need a region of their own, so will the rest.
constexpr size_t kMaxLoneSizes = 48;

bool is_unusual(const Point& point) {
  return std::ranges::any_of(point.sizes, [](int64_t size) { return size >= kUnusualSize; });
}

class Growth {
 public:
  Growth(const SizeSpace& space, const Planner& plan, const Point& start, double reach,
         std::mt19937_64& random)
      : space_(space),
        plan_(plan),
        start_(start),
        random_(random),
        limits_(limits_for(space, start, reach)),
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
    if (!holds_at_the_far_corner() || !holds_within()) return {};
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
    return contains(limits_, point) && !point.is_too_large && check(point) <= Fit::Refitted;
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
    // A condition such as `a + b <= 64` lets one size be largest only while the others are small.
    Sizes small = start_.sizes;
    for (size_t i = 0; i < small.size(); ++i) small[i] = box_[i].least;
    std::optional<Point> best;
    for (Sizes sizes : {start_.sizes, small}) {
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

  // A limit on a product of sizes may be passed only where all of them are large.
  bool holds_at_the_far_corner() {
    Box corner = box_;
    corner.resize(limits_.size());
    Sizes sizes;
    for (const compiled::Bound& bound : corner) sizes.push_back(bound.most);
    while (space_.at(sizes).is_too_large) {
      size_t widest = 0;
      for (size_t i = 0; i < sizes.size(); ++i)
        widest = sizes[i] - corner[i].least > sizes[widest] - corner[widest].least ? i : widest;
      if (sizes[widest] == corner[widest].least) return true;
      sizes[widest] = std::max(sizes[widest] / 2, corner[widest].least);
    }
    int refused = 0;
    for (int i = 0; i < kCandidates && refused < kNeighbours; ++i) {
      // The corner itself is tried first, and then points near it, whose sizes are not equal.
      Sizes near = sizes;
      for (size_t s = 0; s < near.size() && i > 0; ++s)
        near[s] -= static_cast<int64_t>(random_() % (1 + (near[s] - corner[s].least) / 8));
      const Point point = space_.at(near);
      if (!point.is_valid || !contains(box_, point)) continue;
      if (takes(point)) return true;
      ++refused;
    }
    return refused == 0;
  }

  bool holds_within() {
    double points = 1;
    for (size_t i = 0; i < limits_.size(); ++i)
      points *= static_cast<double>(box_[i].most - box_[i].least + 1);
    const bool is_small = points <= kFewPoints;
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
      if (!contains(box_, point) || verdicts_.contains(point.sizes)) continue;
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
  Box box_;
  ir::Choices choices_;
  Fit fit_;
  std::map<Sizes, Fit::Verdict> verdicts_;
};

// The points that no region has taken, among those that stand for all.
class Uncovered {
 public:
  Uncovered(const SizeSpace& space, std::mt19937_64& random)
      : space_(space), marks_(space.symbols.size()) {
    const Point example = space.at(space.example);
    Box near = space.whole();
    for (size_t i = 0; i < marks_.size(); ++i) {
      const auto [least, most] = space.symbols[i];
      const int64_t usual = std::max(kUsualSizes[i], space.example[i] | 1);
      preferred_.push_back(std::max(least, usual < most ? usual : most - (most - least) / 3));
      near[i].least = std::max(least, preferred_[i] - preferred_[i] / 4);
      near[i].most =
          std::min(most, preferred_[i] + std::max(preferred_[i] / 4, space.largest_divisor));
      mark(i, preferred_[i], -1);
      mark(i, least, 1);
    }
    points_.push_back(example);
    for (int i = 0; i < kRandomPoints && !marks_.empty(); ++i) {
      Box box = space.whole();
      for (size_t s = 0; s < box.size(); ++s) {
        if (random() % 2 == 0) box[s] = near[s];
        if (random() % 4 == 0)
          box[s].most = std::min(box[s].most, (box[s].least = space.symbols[s].least) + 3);
      }
      points_.push_back(space.scatter(example, box, random));
    }
    add_grid();
  }

  // The nearest to the preferred sizes.
  std::optional<Point> next() {
    if (points_.empty()) add_grid();
    if (points_.empty()) return {};
    return std::ranges::min(points_, {}, [&](const Point& point) {
      double distance = 0;
      for (size_t i = 0; i < preferred_.size(); ++i)
        distance += std::abs(std::log1p(point.sizes[i]) - std::log1p(preferred_[i]));
      return distance;
    });
  }

  void remove_unusual() {
    std::erase_if(points_, is_unusual);
    for (std::set<int64_t>& marks : marks_)
      marks.erase(marks.lower_bound(kUnusualSize), marks.end());
  }

  void remove(const Box& box) {
    boxes_.push_back(box);
    std::erase_if(points_, [&](const Point& point) { return contains(box, point); });
    for (size_t i = 0; i < marks_.size(); ++i) {
      mark(i, box[i].least, 1);
      mark(i, box[i].least - 1, -1);
      mark(i, box[i].most + 1, 1);
    }
  }

 private:
  void mark(size_t symbol, int64_t size, int step) {
    if (size < space_.symbols[symbol].least || size > space_.symbols[symbol].most) return;
    Sizes sizes = space_.example;
    sizes[symbol] = size;
    const std::optional<Point> point = space_.settle(sizes, symbol, step);
    marks_[symbol].insert(point ? point->sizes[symbol] : size);
  }

  // The faces of the boxes cut the space into cells, and each cell has a point of this grid.
  void add_grid(Sizes sizes = {}) {
    if (sizes.size() == marks_.size()) {
      Point point = space_.at(std::move(sizes));
      const auto has_it = [&](const Box& box) { return contains(box, point); };
      if (point.is_valid && !point.is_too_large && std::ranges::none_of(boxes_, has_it))
        points_.push_back(std::move(point));
      return;
    }
    const std::set<int64_t>& marks = marks_[sizes.size()];
    sizes.push_back(0);
    for (const int64_t size : marks) {
      sizes.back() = size;
      add_grid(sizes);
    }
  }

  const SizeSpace& space_;
  Sizes preferred_;
  std::vector<std::set<int64_t>> marks_;  // by symbol
  std::vector<Point> points_;
  std::vector<Box> boxes_;
};

}  // namespace

Coverage divide_into_regions(const SizeSpace& space, const Planner& plan,
                             const std::function<void(const Region&)>& found) {
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): files are to be reproducible
  const auto grow = [&](const Point& start) {
    for (const double reach : kReaches) {
      if (std::optional<Region> region = Growth(space, plan, start, reach, random).run())
        return *std::move(region);
    }
    return Growth(space, plan, start, 1, random).run().value();
  };
  Uncovered uncovered(space, random);
  std::vector<std::set<int64_t>> lone_sizes(space.symbols.size());
  size_t unusual = 0;
  for (size_t count = 0; const std::optional<Point> start = uncovered.next(); ++count) {
    if (count == kMaxRegions) return Coverage::TooManyRegions;
    const Region region = grow(*start);
    uncovered.remove(region.box);
    found(region);
    unusual += is_unusual(*start) ? 1 : 0;
    if (unusual >= kMaxUnusualRegions) uncovered.remove_unusual();
    for (size_t i = 0; i < lone_sizes.size() && !is_unusual(*start); ++i) {
      const auto [least, most] = space.symbols[i];
      if (region.box[i].least == region.box[i].most && std::cmp_greater(most - least, kMaxRegions))
        lone_sizes[i].insert(region.box[i].least);
      if (lone_sizes[i].size() > kMaxLoneSizes) return Coverage::TooManyRegions;
    }
  }
  return unusual < kMaxUnusualRegions ? Coverage::Whole : Coverage::UsualSizes;
}

}  // namespace tarry::aot
