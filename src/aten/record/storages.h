// Which tensors of a call share memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace tarry::aten {

// Whether its elements simply lie in its storage, on the CPU or the device.
bool is_plain(const at::Tensor& tensor);

// Whether a `written` tensor may share a byte with another one. Separate CPU storages can, as two
// results of `from_numpy` do. Tensors that are undefined or not plain share nothing.
bool writes_overlap(std::span<const at::Tensor> tensors, const std::vector<bool>& written,
                    bool only_across_storages);

// The plain tensors of one call, by the storages that they share.
class Storages {
 public:
  struct Storage {
    const at::Tensor* first;
    int64_t start;  // in bytes: the capture sees offsets from here
    int64_t reach;  // from there: all that the capture may touch
    int64_t bytes;  // of its slot
    bool is_frozen = false;
    int64_t writes = 0;  // if it is frozen: those that PyTorch has counted
  };

  // All that it says of its tensors, without them.
  struct Layout {
    std::vector<Storage> all;
    std::vector<int> firsts;  // by storage
    std::vector<int> of;
  };

  // Unless `absolute`, a slice is the same argument wherever in its storage it lies.
  Storages(std::span<const at::Tensor> tensors, bool absolute);
  // For tensors that are known to have this layout.
  Storages(std::span<const at::Tensor> tensors, const Layout& layout);

  Layout layout() const;
  // Marks each storage whose tensors all have their flag set.
  void freeze(const std::vector<bool>& is_frozen);
  void add_to(std::vector<int64_t>& key, size_t tensor) const;
  // In elements, as the capture sees it.
  int64_t offset(size_t tensor) const;
  // Whether a `written` storage has the reach of no other within its own.
  bool are_apart(const std::vector<bool>& written) const;

  std::span<const at::Tensor> tensors;
  c10::SmallVector<Storage, 8> all;
  c10::SmallVector<int, 8> of;  // by tensor
};

}  // namespace tarry::aten
