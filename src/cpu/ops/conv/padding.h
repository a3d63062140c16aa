// Copies of arrays of (batch, channel, space...), in the layouts that convolutions want.
#pragma once

#include "cpu/ops/transposer.h"
#include "ir/strided.h"

namespace tarry::cpu {

template <class T>
struct Array {
  T* data;
  ir::Strided layout;
  runtime::BufferRef owner;
  runtime::PackedWeights* packed_weights = nullptr;  // of weights that may be kept

  Array<const T> read() const { return {data, layout, owner}; }
};

template <class T>
Array<T> with_first_two_swapped(Array<T> x) {
  std::swap(x.layout.shape[0], x.layout.shape[1]);
  std::swap(x.layout.strides[0], x.layout.strides[1]);
  return x;
}

// Its channels become groups, and the members of each a last dimension, unless there is one.
template <class T>
Array<T> by_groups(Array<T> x, int64_t groups) {
  const int64_t members = x.layout.shape[1] / groups;
  if (members == 1) return x;
  x.layout.shape.push_back(members);
  x.layout.strides.push_back(x.layout.strides[1]);
  x.layout.shape[1] = groups;
  x.layout.strides[1] *= members;
  return x;
}

// Undoes that to a canvas whose groups are adjacent. Its channels get the stride within a group.
template <class T>
Array<T> by_members(Array<T> x, size_t rank) {
  if (x.layout.shape.size() == rank) return x;
  x.layout.shape[1] *= x.layout.shape.back();
  x.layout.strides[1] = x.layout.strides.back();
  x.layout.shape.pop_back();
  x.layout.strides.pop_back();
  return x;
}

// A canvas with its channels last has them in whole vectors. No canvas has a stride that would put
// neighbours in the same sets of the cache.
template <class T>
struct Padder {
  Array<T> blank(const ir::Dims& shape, bool channels_last) const;
  // With zeros around it. May be `x` itself.
  Array<const T> padded(const Array<const T>& x, const ir::Dims& low, const ir::Dims& high,
                        bool channels_last) const;
  // A canvas of this shape with its channels last, on which to make `result`. May be that itself.
  Array<T> output_for(const Array<T>& result, const ir::Dims& shape) const;
  // Copies as much as `to` holds, unless it is the stage.
  void deliver(const Array<T>& from, const Array<T>& to) const;

  const Transposer& transposer;
  const Threads& threads;
};

}  // namespace tarry::cpu
