// Divides a model's sizes into regions (growth.h), until every size has a plan.
#pragma once

#include "aot/growth.h"

namespace tarry::aot {

inline constexpr size_t kMaxRegions = 512;
// A range is often unbounded only for want of a bound. So what cannot be compiled only from this
// size on fails the runs that have such a size, and not the whole model.
inline constexpr int64_t kUnusualSize = 1 << 16;

enum class Coverage : uint8_t { Whole, UsualSizes, TooManyRegions };

// Calls `found` for each region, in the order in which a run is to try them.
Coverage divide_into_regions(const SizeSpace& space, const Planner& plan,
                             const std::function<void(const Region&)>& found);

}  // namespace tarry::aot
