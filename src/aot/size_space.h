// The sizes that a model may be given.
//
// A point's coordinates are its symbols, and then what else can change a plan abruptly: the
// remainder of each division of sizes, and which side of each minimum or maximum wins.
#pragma once

#include <random>

#include "aot/fit.h"

namespace tarry::aot {

using Box = std::vector<compiled::Bound>;  // by coordinate

class SizeSpace {
 public:
  // Such a coordinate has no value, as after a division by zero.
  static constexpr int64_t kUndefined = INT64_MIN;

  struct Point {
    Sizes sizes;
    std::vector<int64_t> coordinates;
    std::vector<int64_t> atoms;  // see Factors
    bool is_valid = false;       // within the ranges and the conditions
    bool is_too_large = false;   // for its tensors to fit any memory
  };

  // `hints` are the extents and sizes of the model's tensors, and the numbers that it computes from
  // sizes. The formulas of the coordinates are added to the manifest's.
  SizeSpace(compiled::Manifest& manifest, std::span<const compiled::FormulaId> hints,
            Sizes example);

  Point at(Sizes sizes) const;
  // The first valid point, going from `sizes` along one symbol by `step`, whose other coordinates
  // than the symbols are within `box` if there is one.
  std::optional<Point> settle(Sizes sizes, size_t symbol, int step, const Box* box = nullptr) const;
  // Moves a valid point along each symbol, to a random size within its bound.
  Point scatter(Point point, const Box& box, std::mt19937_64& random) const;
  Box box_of(const Point& point) const;
  Box whole() const;

  const Factors& factors() const { return factors_; }

  const std::vector<compiled::Symbol> symbols;
  const Sizes example;
  int64_t largest_divisor = 1;

 private:
  void add_hint(compiled::FormulaId id, std::vector<bool>& is_seen);

  Factors factors_;
  std::vector<compiled::FormulaId> conditions_;
  std::vector<compiled::FormulaId> coordinates_;
};

// The combinations of sizes that these bounds of symbols allow.
double count_of_sizes(std::span<const compiled::Bound> bounds);

// From coordinate `first` on.
bool contains(const Box& box, const SizeSpace::Point& point, size_t first = 0);

}  // namespace tarry::aot
