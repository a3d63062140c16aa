// The last part of compiling, which turns a schedule into steps that can run.
#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/program.h"
#include "cpu/schedule.h"

namespace tarry::cpu {

// Gives each step its machine code or routine, and its addresses. Moves the launches out of
// `schedule`. `sample` holds the words of one run, for which kernels may be specialised.
std::vector<Program::Step> bind(Schedule& schedule, std::span<const runtime::Word> sample,
                                const Host& host, KernelCache& kernels);

}  // namespace tarry::cpu
