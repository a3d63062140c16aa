#include "aten/record/storages.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "aten/device/device.h"
#include "ir/strided.h"

namespace tarry::aten {
namespace {

int64_t start_of(const at::Tensor& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

int64_t end_of(const at::Tensor& tensor) {
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return start_of(tensor) + static_cast<int64_t>(span);
}

// Each storage of the device is an address space of its own, and the CPU's are all in space 0.
struct Range {
  intptr_t space;
  int64_t begin;
  int64_t end;
  size_t owner;

  auto operator<=>(const Range&) const = default;
};

using Ranges = c10::SmallVector<Range, 8>;

int64_t address_of(const c10::Storage& storage) {
  return storage.device_type() == c10::kCPU ? reinterpret_cast<intptr_t>(storage.data()) : 0;
}

Range range_in(const c10::Storage& storage, int64_t begin, int64_t end, size_t owner) {
  const void* space = storage.device_type() == c10::kCPU ? nullptr : storage.unsafeGetStorageImpl();
  const int64_t address = address_of(storage);
  return {reinterpret_cast<intptr_t>(space), address + begin, address + end, owner};
}

// Whether `clash` holds for the owners of any two ranges that intersect.
template <class Clash>
bool any_clash(Ranges& ranges, const Clash& clash) {
  std::ranges::sort(ranges);
  for (const Range* a = ranges.begin(); a != ranges.end(); ++a) {
    for (const Range* b = a + 1; b != ranges.end() && b->space == a->space && b->begin < a->end;
         ++b) {
      if (clash(a->owner, b->owner)) return true;
    }
  }
  return false;
}

ir::Strided addresses_of(const at::Tensor& tensor) {
  ir::Strided bytes = bytes_of(tensor);
  bytes.offset += address_of(tensor.storage());
  return bytes;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage() &&
         (tensor.is_cpu() || on_device(tensor));
}

bool writes_overlap(std::span<const at::Tensor> tensors, const std::vector<bool>& written,
                    bool only_across_storages) {
  Ranges ranges;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (is_plain(tensor) && tensor.numel() > 0)
      ranges.push_back(range_in(tensor.storage(), start_of(tensor), end_of(tensor), i));
  }
  return any_clash(ranges, [&](size_t a, size_t b) {
    const bool is_exempt = only_across_storages && tensors[a].is_alias_of(tensors[b]);
    return (written.at(a) || written.at(b)) && !is_exempt &&
           may_overlap(addresses_of(tensors[a]), addresses_of(tensors[b]));
  });
}

Storages::Storages(std::span<const at::Tensor> tensors, bool absolute) : tensors(tensors) {
  constexpr size_t kFew = 8;
  ska::flat_hash_map<const void*, int> numbers;
  if (tensors.size() > kFew) numbers.reserve(tensors.size());
  c10::SmallVector<int64_t, 8> ends;
  for (const at::Tensor& tensor : tensors) {
    const auto is_same = [&](const Storage& s) {
      return s.first->storage().is_alias_of(tensor.storage());
    };
    const int number =
        tensors.size() <= kFew
            ? static_cast<int>(std::ranges::find_if(all, is_same) - all.begin())
            : numbers.emplace(tensor.storage().unsafeGetStorageImpl(), static_cast<int>(all.size()))
                  .first->second;
    if (number == std::ssize(all)) {
      all.push_back({&tensor, start_of(tensor), 0, 0});
      ends.push_back(0);
    }
    of.push_back(number);
    Storage& storage = all[number];
    const bool mixed = tensor.itemsize() != storage.first->itemsize();
    storage.start = absolute || mixed ? 0 : std::min(storage.start, start_of(tensor));
    ends[number] = std::max(ends[number], end_of(tensor));
  }
  for (size_t s = 0; s < all.size(); ++s) {
    const auto bytes = static_cast<int64_t>(all[s].first->storage().nbytes());
    TORCH_CHECK(ends[s] <= bytes || ends[s] == all[s].start, "A tensor needs ", ends[s],
                " bytes, but its storage has been resized to ", bytes);
    all[s].reach = absolute ? bytes : ends[s] - all[s].start;
    all[s].bytes = on_device(*all[s].first) ? bytes : all[s].reach;
  }
}

Storages::Storages(std::span<const at::Tensor> tensors, const Layout& layout)
    : tensors(tensors), all(layout.all), of(layout.of) {
  for (size_t s = 0; s < all.size(); ++s) all[s].first = &tensors[layout.firsts[s]];
}

Storages::Layout Storages::layout() const {
  Layout layout{{all.begin(), all.end()}, {}, {of.begin(), of.end()}};
  for (Storage& each : layout.all)
    layout.firsts.push_back(static_cast<int>(std::exchange(each.first, nullptr) - tensors.data()));
  return layout;
}

int64_t Storages::offset(size_t tensor) const {
  return (start_of(tensors[tensor]) - all[of[tensor]].start) /
         static_cast<int64_t>(tensors[tensor].itemsize());
}

void Storages::freeze(const std::vector<bool>& is_frozen) {
  for (Storage& storage : all) storage.is_frozen = true;
  for (size_t i = 0; i < tensors.size(); ++i) {
    Storage& storage = all[of[i]];
    storage.is_frozen &= is_frozen[i];
    if (storage.is_frozen && !tensors[i].is_inference()) storage.writes += tensors[i]._version();
  }
}

void Storages::add_to(std::vector<int64_t>& key, size_t tensor) const {
  const at::Tensor& t = tensors[tensor];
  const Storage& storage = all[of[tensor]];
  const int64_t kind = static_cast<int64_t>(t.scalar_type()) | int64_t{t.is_conj()} << 8 |
                       int64_t{t.is_neg()} << 9 | int64_t{on_device(t)} << 10 | t.dim() << 16;
  key.insert(key.end(), {kind, of[tensor], offset(tensor), storage.reach, storage.bytes});
  key.insert(key.end(), t.sizes().begin(), t.sizes().end());
  key.insert(key.end(), t.strides().begin(), t.strides().end());
}

bool Storages::are_apart(const std::vector<bool>& written) const {
  Ranges ranges;
  bool any_written = false;
  for (size_t s = 0; s < all.size(); ++s) any_written |= written[s] && all[s].first->is_cpu();
  for (size_t s = 0; any_written && s < all.size(); ++s) {
    const Storage& each = all[s];
    if (each.first->is_cpu() && each.reach > 0)
      ranges.push_back(range_in(each.first->storage(), each.start, each.start + each.reach, s));
  }
  return !any_clash(ranges, [&](size_t a, size_t b) { return written[a] || written[b]; });
}

}  // namespace tarry::aten
