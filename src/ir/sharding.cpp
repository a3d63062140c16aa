#include "ir/sharding.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "ir/hash.h"
#include "ir/strided.h"
#include "ir/text.h"

namespace tarry::ir {
namespace {

struct Table {
  std::mutex mutex;
  std::deque<Sharding> by_id;
  std::unordered_map<std::vector<int64_t>, const Sharding*, WordsHash> by_contents;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

}  // namespace

const Sharding* Sharding::of(Type type, Dims tiles, Dims devices) {
  Dims ascending = devices;
  std::ranges::sort(ascending);
  if (tiles.size() != type.shape.size() || product(tiles) < 1 || devices.empty() ||
      std::ssize(devices) % product(tiles) != 0 ||
      ascending != all_dims(static_cast<int>(devices.size()))) {
    throw std::invalid_argument(concat("Devices [", join(devices, ", "), "] cannot hold ",
                                       to_string(type), " in [", join(tiles, ", "), "] tiles"));
  }
  Sharding made{std::move(type), std::move(tiles), std::move(devices)};
  for (int64_t* tile = made.devices.begin(); tile != made.devices.end(); tile += made.copies())
    std::sort(tile, tile + made.copies());
  std::vector<int64_t> key{static_cast<int64_t>(made.type.dtype), made.type.rank()};
  for (const Dims* list : {&made.type.shape, &made.tiles, &made.devices})
    key.insert(key.end(), list->begin(), list->end());
  made.fingerprint = WordsHash()(key);

  const std::scoped_lock lock(table().mutex);
  const Sharding*& known = table().by_contents[std::move(key)];
  if (known != nullptr) return known;
  made.id = std::ssize(table().by_id);
  return known = &table().by_id.emplace_back(std::move(made));
}

const Sharding* Sharding::replicated(Type type, int device_count) {
  Dims ones(type.shape.size(), 1);
  return of(std::move(type), std::move(ones), all_dims(device_count));
}

const Sharding* Sharding::with_id(int64_t id) {
  const std::scoped_lock lock(table().mutex);
  return &table().by_id.at(id);
}

Dims Sharding::tile_shape() const {
  Dims shape = type.shape;
  for (size_t d = 0; d < shape.size(); ++d) shape[d] = (shape[d] + tiles[d] - 1) / tiles[d];
  return shape;
}

Dims Sharding::padded_shape() const {
  Dims shape = tile_shape();
  for (size_t d = 0; d < shape.size(); ++d) shape[d] *= tiles[d];
  return shape;
}

const Sharding* Sharding::without_excess_tiles() const {
  Dims kept = tiles;
  for (size_t d = 0; d < kept.size(); ++d) {
    if (kept[d] > type.shape[d]) kept[d] = 1;
  }
  Dims regrouped = devices;
  std::ranges::sort(regrouped, {}, [&](int64_t device) {
    const Dims position = tile_of(device);
    int64_t tile = 0;
    for (size_t d = 0; d < kept.size(); ++d) tile = tile * kept[d] + position[d] % kept[d];
    return tile;
  });
  return of(type, std::move(kept), std::move(regrouped));
}

Dims Sharding::tile_of(int64_t device) const {
  int64_t tile = (std::ranges::find(devices, device) - devices.begin()) / copies();
  Dims position(tiles.size());
  for (size_t d = tiles.size(); d-- > 0; tile /= tiles[d]) position[d] = tile % tiles[d];
  return position;
}

std::string to_string(const Sharding& sharding) {
  if (sharding.is_replicated()) return "{replicated}";
  Dims grid = sharding.tiles;
  if (sharding.copies() > 1) grid.push_back(sharding.copies());
  return concat("{devices=[", join(grid, ","), ']', join(sharding.devices, ","),
                sharding.copies() > 1 ? " last_tile_dim_replicate}" : "}");
}

}  // namespace tarry::ir
