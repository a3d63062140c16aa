#pragma once

#include <vector>

#include "cpu/codegen/kernel_cache.h"
#include "cpu/program.h"
#include "cpu/schedule.h"

namespace tarry::cpu {

// Gives each step its machine code or routine, and its places in memory. Uses up the launches.
std::vector<Program::Step> bind(Schedule& schedule, std::span<const runtime::Word> sample,
                                const Host& host, KernelCache& kernels);

}  // namespace tarry::cpu
