// Divides a model's sizes into regions, each of which one plan serves.
//
// Lowerings and fusion need concrete sizes. So a region starts from the plan at one point, and
// grows by planning at others with the same heuristic choices (ir/choices.h). It takes a point if
// that plan has the same structure, and formulas give all its numbers (fit.h). Whatever a plan
// relies on is then of one of two kinds:
//   an equality, which holds at unrelated points only if it holds at all;
//   an inequality, which holds between two points at which it does.
// So a region is a box with such a point on each face, and random points within it check the
// formulas. A point within it may have another plan of its own, since two of its sizes happen to be
// equal, but the region's plan is right there too. Sizes 0 and 1 always get plans of their own.
#pragma once

#include <functional>

#include "aot/size_space.h"

namespace tarry::aot {

inline constexpr size_t kMaxRegions = 512;
// A range is often unbounded only for want of a bound. So what cannot be compiled only from this
// size on fails the runs that have such a size, and not the whole model.
inline constexpr int64_t kUnusualSize = 1 << 16;

struct Region {
  Box box;
  Fit fit;  // whose first sizes are those that it started from
};

using Planner = std::function<compiled::ArchiveWriter(const Sizes&)>;

enum class Coverage : uint8_t { Whole, UsualSizes, TooManyRegions };

// Calls `found` for each region, in the order in which a run is to try them.
Coverage divide_into_regions(const SizeSpace& space, const Planner& plan,
                             const std::function<void(const Region&)>& found);

}  // namespace tarry::aot
