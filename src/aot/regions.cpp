#include "aot/regions.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace tarry::aot {
namespace {

using Point = SizeSpace::Point;

// A region starts near these unless the example is larger. They are large enough for heuristics to
// choose as they would for real work, and as primes are unlikely to equal another extent.
constexpr std::array<int64_t, compiled::kMaxSymbols> kUsualSizes{37, 43, 53, 59, 67, 71};
// This many random points stand for a large space. A smaller one is covered at all its points.
constexpr int kRandomPoints = 8192;
constexpr size_t kMaxUnusualRegions = 64;
// If this many sizes of a wide range each need a region of their own, so will the rest.
constexpr size_t kMaxLoneSizes = 48;

bool is_unusual(const Point& point) {
  return std::ranges::any_of(point.sizes, [](int64_t size) { return size >= kUnusualSize; });
}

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
    if (count_of_sizes(space.whole()) <= kRandomPoints) {
      for (size_t i = 0; i < marks_.size(); ++i) {
        for (int64_t size = space.symbols[i].least; size <= space.symbols[i].most; ++size)
          marks_[i].insert(size);
      }
    }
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
  Uncovered uncovered(space, random);
  std::vector<std::set<int64_t>> lone_sizes(space.symbols.size());
  size_t unusual = 0;
  for (size_t count = 0; const std::optional<Point> start = uncovered.next(); ++count) {
    if (count == kMaxRegions) return Coverage::TooManyRegions;
    const Region region = grow_region(space, plan, *start, random);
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
