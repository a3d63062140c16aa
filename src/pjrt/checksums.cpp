#include "pjrt/checksums.h"

#include <utility>

#include "ir/hash.h"
#include "ir/text.h"
#include "pjrt/group.h"

namespace tarry::pjrt {

uint64_t Checksums::of(const runtime::Buffer& host) {
  return hash_bytes({reinterpret_cast<const char*>(host.data()), host.size()});
}

void Checksums::add_whole(uint64_t checksum) {
  const std::scoped_lock lock(mutex_);
  of_wholes_ = mix(of_wholes_, checksum);
}

void Checksums::add_shard(const ir::Sharding& sharding, uint64_t checksum) {
  const std::scoped_lock lock(mutex_);
  auto& [known, sum] = of_shards_[sharding.fingerprint];
  known = &sharding;
  sum = mix(sum, checksum);
  // Ranks that would announce different numbers of lines thus disagree on the first.
  of_wholes_ = mix(of_wholes_, sharding.fingerprint);
}

std::vector<std::string> Checksums::take(int rank) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> lines{concat("it on whole tensors, numbers and seeds with the checksum ",
                                        std::exchange(of_wholes_, 0))};
  for (const auto& [fingerprint, entry] : std::exchange(of_shards_, {})) {
    const auto& [sharding, sum] = entry;
    lines.push_back(Group::about(join(sharding->tile_of(rank), ","),
                                 concat("it on its copy of a shard of ", to_string(sharding->type),
                                        " with the checksum ", sum)));
  }
  return lines;
}

}  // namespace tarry::pjrt
