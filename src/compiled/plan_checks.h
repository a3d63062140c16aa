// Checks a plan that has come from a file, or from formulas at sizes that were never planned.
#pragma once

namespace tarry::compiled {

struct Plan;

// Throws unless every index is in range, and every access lies within its allocation.
void check_plan(const Plan& plan);

}  // namespace tarry::compiled
