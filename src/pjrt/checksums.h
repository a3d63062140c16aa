// What several processes must give a sharded program alike. XLA assumes that copies are equal, and
// computes a mixture of them if they are not.
#pragma once

#include <map>
#include <mutex>

#include "ir/sharding.h"
#include "runtime/buffer.h"

namespace tarry::pjrt {

class Checksums {
 public:
  static uint64_t of(const runtime::Buffer& host);

  // Of an array that every process gives whole.
  void add_whole(uint64_t checksum);
  // Of a shard that this process gives, as do the others that hold its tile.
  void add_shard(const ir::Sharding& sharding, uint64_t checksum);
  // The lines that `rank` announces for all that was added, which is then forgotten.
  std::vector<std::string> take(int rank);

 private:
  std::mutex mutex_;
  uint64_t of_wholes_ = 0;
  // By the sharding's fingerprint, which orders them alike in every process.
  std::map<uint64_t, std::pair<const ir::Sharding*, uint64_t>> of_shards_;
};

}  // namespace tarry::pjrt
