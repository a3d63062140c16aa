// A routine's handle on its weights in packed form, from the cache of runtime/packed_weights.h.
#pragma once

#include <initializer_list>

#include "ir/type.h"
#include "runtime/packed_weights.h"

namespace tarry::cpu {

// Tells apart the copies that different methods make of the same weights.
enum class PackedFormat : uint8_t { Gemm, Panels, Blocks, WinogradWhole, WinogradBlocks };

template <class T>
class PackedCopy {
 public:
  // Finds the copy, or has `pack` write its `count` elements if it is time to make one. `cache` may
  // be null. `settings` are all the extents, strides and options that `pack` depends on.
  template <class Pack>
  PackedCopy(runtime::PackedWeights* cache, PackedFormat format, const T* source,
             std::initializer_list<ir::Dims> settings, int64_t count, const Pack& pack) {
    if (cache == nullptr) return;
    runtime::PackedWeights::Key key{static_cast<int64_t>(format),
                                    reinterpret_cast<intptr_t>(source), sizeof(T)};
    for (const ir::Dims& list : settings) {
      key.push_back(std::ssize(list));
      key.insert(key.end(), list.begin(), list.end());
    }
    copy_ = cache->find(key, count * sizeof(T),
                        [&](std::byte* memory) { pack(reinterpret_cast<T*>(memory)); });
  }

  // Null if there is no copy, and the routine must pack as it goes.
  T* data() const { return copy_ ? reinterpret_cast<T*>(copy_->data()) : nullptr; }

 private:
  runtime::BufferRef copy_;
};

}  // namespace tarry::cpu
