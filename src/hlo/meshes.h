// Shardings in the terms of Shardy, XLA's partitioner: named axes of a mesh of devices.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/sharding.h"

namespace tarry::hlo {

// Shardings propagate only within a mesh. So every axis has a prime size, which lets one mesh
// stand for all that order their devices alike, such as 2 x 4 and 8 x 1.
class Meshes {
 public:
  explicit Meshes(int device_count);

  // Like `<@mesh0, [{"a0"}, {}]>`.
  std::string attribute(const ir::Sharding& sharding);
  // Like `<@mesh0, [{}, {?}]>`: whole along `dims`, and open to any sharding along the others.
  static std::string open_attribute(size_t rank, const ir::Dims& dims);
  // A line for each mesh that the attributes have named.
  std::string declarations() const;

 private:
  struct Mesh {
    ir::Dims sizes;
    ir::Dims devices;  // in row-major order
  };

  // By dimension, the axes that it is cut along, if there are such.
  static std::optional<std::vector<ir::Dims>> axes_in(const Mesh& mesh,
                                                      const ir::Sharding& sharding);

  std::vector<Mesh> meshes_;
};

}  // namespace tarry::hlo
