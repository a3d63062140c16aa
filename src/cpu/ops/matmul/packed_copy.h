// Weights in the form that a product wants them, for as long as they do not change.
#pragma once

#include <initializer_list>

#include "ir/type.h"
#include "runtime/packed_weights.h"

namespace tarry::cpu {

enum class PackedFormat : uint8_t { Panels, Blocks, WinogradWhole, WinogradBlocks };

template <class T>
class PackedCopy {
 public:
  // `of_source` may be null. `facts` are the extents, strides and settings that `fill` goes by.
  template <class Fill>
  PackedCopy(runtime::PackedWeights* of_source, PackedFormat form, const T* source,
             std::initializer_list<ir::Dims> facts, int64_t count, const Fill& fill) {
    if (of_source == nullptr) return;
    runtime::PackedWeights::Key key{static_cast<int64_t>(form), reinterpret_cast<intptr_t>(source),
                                    sizeof(T)};
    for (const ir::Dims& list : facts) {
      key.push_back(std::ssize(list));
      key.insert(key.end(), list.begin(), list.end());
    }
    copy_ = of_source->find(key, count * sizeof(T),
                            [&](std::byte* memory) { fill(reinterpret_cast<T*>(memory)); });
  }

  // Null if the weights are not kept.
  T* data() const { return copy_ ? reinterpret_cast<T*>(copy_->data()) : nullptr; }

 private:
  runtime::BufferRef copy_;
};

}  // namespace tarry::cpu
