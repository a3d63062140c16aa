// What this processor can do. The JIT, the loader of compiled models and the routines all ask here.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace tarry::runtime {

// Those of its features that Tarry can use, by LLVM's names. They include the architecture, which
// is "x86-64" or "aarch64", and x86's levels, such as "x86-64-v3".
const std::vector<std::string_view>& processor_features();
bool has_feature(std::string_view name);

// Linux lets a process use the registers of Intel's matrix unit only once it has asked, which this
// does. Signal stacks must be larger from then on.
bool request_amx();

bool is_amd();

// Of the first core, or 0 if the system does not say.
int64_t l2_cache_bytes();
// As Linux lists it in `sys` under `root`.
int64_t listed_l2_cache_bytes(const std::filesystem::path& root);

}  // namespace tarry::runtime
