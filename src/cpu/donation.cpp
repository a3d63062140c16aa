#include "cpu/donation.h"

#include <algorithm>
#include <utility>

#include "runtime/pool.h"

namespace tarry::cpu {
namespace {

// Copying this much stays within L1, and costs less than a claim's system calls.
constexpr size_t kSmallInputBytes = size_t{16} << 10;

}  // namespace

DonationGuard::~DonationGuard() {
  for (Backup& backup : backups_) {
    std::copy_n(backup.copy->data(), backup.copy->size(), backup.original->data());
    *backup.input = std::move(backup.original);
  }
}

runtime::BufferRef DonationGuard::take(runtime::BufferRef& input, int64_t bytes_to_finish) {
  const bool is_small = input->size() <= kSmallInputBytes;
  const bool will_finish =
      claim_.is_held() || (!is_small && runtime::pool::fits_in_cgroup(bytes_to_finish) &&
                           claim_.try_claim(bytes_to_finish));
  if (!will_finish)
    backups_.push_back({&input, input, runtime::copy_of(input->data(), input->size())});
  return std::move(input);
}

}  // namespace tarry::cpu
