// Grows a region: a box of sizes that one plan serves.
//
// Lowerings and fusion need concrete sizes. So a region starts from the plan at one point, and
// grows by planning at others with the same heuristic choices (ir/choices.h). It takes a point if
// that plan has the same structure, and formulas give all its numbers (fit.h). Whatever a plan
// relies on is then of one of three kinds:
//   an equality, which holds at unrelated points only if it holds at all;
//   an inequality, which holds within a box if it does at every corner;
//   a remainder, which is the same at consecutive sizes only if it is at all.
// So a region must take those points, and others check its formulas. A point within it may have
// another plan of its own, since two of its sizes happen to be equal, but the region's plan is
// right there too. Sizes 0 and 1 always get plans of their own.
#pragma once

#include <functional>

#include "aot/size_space.h"

namespace tarry::aot {

struct Region {
  Box box;
  Fit fit;  // whose first sizes are those that it started from
};

using Planner = std::function<compiled::ArchiveWriter(const Sizes&)>;

// At worst, the region is its start alone.
Region grow_region(const SizeSpace& space, const Planner& plan, const SizeSpace::Point& start,
                   std::mt19937_64& random);

}  // namespace tarry::aot
