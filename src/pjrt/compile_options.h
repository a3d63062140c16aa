// How a plugin is to compile a module.
#pragma once

#include "hlo/module.h"
#include "pjrt/client.h"

namespace tarry::pjrt {

// A serialised CompileOptionsProto.
std::string compile_options(const Client& client, const hlo::Module& module);

// Older plugins refuse this flag. Newer ones are given shardings in the older form, and unless it
// is off they complain of that before they turn it off themselves.
inline constexpr std::string_view kNewShardingFormat = "xla_enable_hlo_sharding_v3";
// To be appended to the others.
std::string option_that_turns_off(std::string_view flag);

}  // namespace tarry::pjrt
