#include "cpu/support/routines.h"

#include <cstring>

#include "cpu/support/parallel.h"

namespace tarry::cpu {

void copy_bytes(const Threads& threads, const std::byte* from, std::byte* to, size_t bytes) {
  constexpr double kWorkPerByte = 0.1;  // in vector instructions
  if (bytes == 0) return;
  run_ranges(threads, static_cast<int64_t>(bytes), kWorkPerByte, [&](int64_t start, int64_t end) {
    std::memcpy(to + start, from + start, end - start);
  });
}

}  // namespace tarry::cpu
