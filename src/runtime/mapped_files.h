// Memory that is mapped from a file, as a checkpoint's tensors are.
#pragma once

#include <cstddef>
#include <span>

namespace tarry::runtime {

// Takes out of the process's resident memory the whole pages of `bytes` that are still the file's.
// Their contents stay, and the next read maps them again.
void release_file_pages(std::span<const std::byte> bytes);

}  // namespace tarry::runtime
