#include "hlo/meshes.h"

#include <algorithm>

#include "ir/strided.h"
#include "ir/text.h"

namespace tarry::hlo {
namespace {

using ir::Dims;

Dims prime_factors(const Dims& numbers) {
  Dims primes;
  for (int64_t rest : numbers) {
    for (int64_t prime = 2; rest > 1; ++prime) {
      for (; rest % prime == 0; rest /= prime) primes.push_back(prime);
    }
  }
  return primes;
}

}  // namespace

Meshes::Meshes(int device_count) {
  if (device_count > 1)
    meshes_.push_back({prime_factors({device_count}), ir::all_dims(device_count)});
}

std::optional<std::vector<Dims>> Meshes::axes_in(const Mesh& mesh, const ir::Sharding& sharding) {
  const Dims strides = ir::row_major_strides(mesh.sizes);
  std::vector<Dims> axes(sharding.tiles.size());
  for (size_t d = 0; d < axes.size(); ++d) {
    const auto tile = [&](int64_t position) { return sharding.tile_of(mesh.devices[position])[d]; };
    for (int64_t axis = 0; axis < std::ssize(strides); ++axis) {
      if (tile(strides[axis]) > 0) axes[d].push_back(axis);
    }
    std::ranges::sort(axes[d], std::greater(), [&](int64_t axis) { return tile(strides[axis]); });
    for (int64_t position = 0; position < std::ssize(mesh.devices); ++position) {
      int64_t expected = 0;
      for (int64_t axis : axes[d])
        expected = expected * mesh.sizes[axis] + position / strides[axis] % mesh.sizes[axis];
      if (tile(position) != expected) return std::nullopt;
    }
  }
  return axes;
}

std::string Meshes::attribute(const ir::Sharding& sharding) {
  for (size_t m = 0;; ++m) {
    if (m == meshes_.size()) {
      Dims grid = sharding.tiles;
      grid.push_back(sharding.copies());
      meshes_.push_back({prime_factors(grid), sharding.devices});
    }
    const std::optional<std::vector<Dims>> axes = axes_in(meshes_[m], sharding);
    if (!axes) continue;
    std::vector<std::string> dims;
    for (const Dims& along : *axes)
      dims.push_back(along.empty() ? "{}" : concat("{\"a", join(along, "\", \"a"), "\"}"));
    return concat("<@mesh", m, ", [", join(dims, ", "), "]>");
  }
}

std::string Meshes::open_attribute(size_t rank, const Dims& dims) {
  std::vector<std::string> entries(rank, "{?}");
  for (int64_t d : dims) entries[d] = "{}";
  return concat("<@mesh0, [", join(entries, ", "), "]>");
}

std::string Meshes::declarations() const {
  std::string text;
  for (size_t m = 0; m < meshes_.size(); ++m) {
    const auto& [sizes, devices] = meshes_[m];
    std::vector<std::string> axes;
    for (int64_t size : sizes) axes.push_back(concat("\"a", axes.size(), "\"=", size));
    append(text, "  sdy.mesh @mesh", m, " = <[", join(axes, ", "), ']');
    if (!std::ranges::is_sorted(devices)) append(text, ", device_ids=[", join(devices, ", "), ']');
    text += ">\n";
  }
  return text;
}

}  // namespace tarry::hlo
