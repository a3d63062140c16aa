// Copies of arrays of (batch, channel, space...), in the layouts that convolutions want.
#pragma once

#include "cpu/transposer.h"
#include "ir/strided.h"

namespace tarry::cpu {

template <class T>
struct Array {
  T* data;
  ir::Strided layout;
  runtime::BufferRef owner;
  runtime::Derivatives* derivatives = nullptr;  // of weights that may be kept

  Array<const T> read() const { return {data, layout, owner}; }
};

// A canvas with its channels last has them in whole vectors. No canvas has a stride that would put
// neighbours in the same sets of the cache.
template <class T>
struct Canvases {
  Array<T> blank(const ir::Dims& shape, bool channels_last) const;
  // With zeros around it. May be `x` itself.
  Array<const T> padded(const Array<const T>& x, const ir::Dims& low, const ir::Dims& high,
                        bool channels_last) const;
  // A canvas of this shape with its channels last, on which to make `result`. May be that itself.
  Array<T> stage_for(const Array<T>& result, const ir::Dims& shape) const;
  // Copies as much as `to` holds, unless it is the stage.
  void deliver(const Array<T>& from, const Array<T>& to) const;

  const Transposer& transposer;
  const Threads& threads;
};

}  // namespace tarry::cpu
