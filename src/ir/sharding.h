// How an array is spread over devices.
#pragma once

#include <string>
#include <vector>

#include "ir/type.h"

namespace tarry::ir {

// Cuts the array into a grid of equal tiles, the last ones padded, and gives each to some devices.
// Equal ones are one object, which is never destroyed.
struct Sharding {
  // Throws std::invalid_argument unless the tiles have one number of devices each.
  static const Sharding* of(Type type, Dims tiles, Dims devices);
  static const Sharding* replicated(Type type, int device_count);
  static const Sharding* with_id(int64_t id);

  int64_t copies() const { return std::ssize(devices) / product(tiles); }
  bool is_replicated() const { return product(tiles) == 1; }
  Dims tile_shape() const;
  Dims padded_shape() const;
  // The same, but whole along each dimension that has more tiles than elements.
  const Sharding* without_excess_tiles() const;
  // Which tile, along each dimension, this device holds.
  Dims tile_of(int64_t device) const;

  Type type;     // of the whole array
  Dims tiles;    // by dimension: how many
  Dims devices;  // those of each tile, ascending, with the tiles in row-major order
  int64_t id = 0;
  uint64_t fingerprint = 0;  // a hash that is the same in every process
};

// As XLA writes it, like `{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}`.
std::string to_string(const Sharding& sharding);

// What a program for an accelerator depends on, besides its ops.
struct Placement {
  const Sharding* of(int64_t index) const {
    return index < std::ssize(shardings) ? shardings[index] : nullptr;
  }
  bool operator==(const Placement&) const = default;

  int partitions = 1;  // the devices that run it together
  // By Input, or by slot of a tape. Where there is none, each device has the whole array.
  std::vector<const Sharding*> shardings;
  Numerics numerics;
};

}  // namespace tarry::ir
