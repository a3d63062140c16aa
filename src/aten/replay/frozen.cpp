#include "aten/replay/frozen.h"

#include <mutex>
#include <unordered_map>

#include "runtime/singleton.h"

namespace tarry::aten {
namespace {

struct FrozenStorages {
  struct Entry {
    // It also keeps the storage's address from being reused.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::array<int64_t, 3> state{};  // the address and size of the memory, and the count of writes
    std::shared_ptr<runtime::PackedWeights> weights;
  };

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Entry> entries;
};

}  // namespace

std::shared_ptr<runtime::PackedWeights> frozen_weights(const Storages& arguments, size_t s) {
  const Storages::Storage& argument = arguments.all[s];
  if (!argument.is_frozen) return nullptr;
  const c10::Storage& storage = argument.first->storage();
  const std::array state{reinterpret_cast<intptr_t>(storage.data()) + argument.start,
                         argument.bytes, argument.writes};
  auto& frozen = runtime::singleton<FrozenStorages>();
  std::vector<FrozenStorages::Entry> freed_after_unlocking;
  const std::scoped_lock lock(frozen.mutex);
  const auto known = frozen.entries.find(storage.unsafeGetStorageImpl());
  if (known != frozen.entries.end() && known->second.state == state) return known->second.weights;
  // Nothing tells us when a storage dies, so new weights make room by dropping those of the dead.
  std::erase_if(frozen.entries, [&](auto& each) {
    const bool goes = each.second.storage.expired() || each.first == storage.unsafeGetStorageImpl();
    if (goes) freed_after_unlocking.push_back(each.second);
    return goes;
  });
  const auto weights = std::make_shared<runtime::PackedWeights>(true);
  frozen.entries.emplace(storage.unsafeGetStorageImpl(),
                         FrozenStorages::Entry{storage.getWeakStorageImpl(), state, weights});
  return weights;
}

}  // namespace tarry::aten
