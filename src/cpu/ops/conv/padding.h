// Padded copies of a convolution's arrays, in the layouts that its inner loops need. With the zeros
// in memory, those loops never test whether a tap lies outside the image.
#pragma once

#include "cpu/ops/transposer.h"
#include "ir/strided.h"

namespace tarry::cpu {

// Its dimensions are (batch, channel, space...), or (output, input, space...) for weights.
template <class T>
struct Array {
  T* data;
  ir::Strided layout;
  runtime::BufferRef owner;    // null if the memory is the caller's
  Weights* weights = nullptr;  // set for the weights of a forward pass

  Array<const T> read() const { return {data, layout, owner}; }
};

template <class T>
Array<T> with_first_two_swapped(Array<T> x) {
  std::swap(x.layout.shape[0], x.layout.shape[1]);
  std::swap(x.layout.strides[0], x.layout.strides[1]);
  return x;
}

// Views `x` as (batch, group, space..., channel within the group). A copy of that view with its
// "channels" last has the groups adjacent. If each group has one channel, this is `x` itself.
template <class T>
Array<T> split_groups(Array<T> x, int64_t groups) {
  const int64_t per_group = x.layout.shape[1] / groups;
  if (per_group == 1) return x;
  x.layout.shape.push_back(per_group);
  x.layout.strides.push_back(x.layout.strides[1]);
  x.layout.shape[1] = groups;
  x.layout.strides[1] *= per_group;
  return x;
}

// Gives such a copy its original `rank` again. The channels' stride is then the one within a group,
// and the stride of 1 between groups is left implicit.
template <class T>
Array<T> merge_groups(Array<T> x, size_t rank) {
  if (x.layout.shape.size() == rank) return x;
  x.layout.shape[1] *= x.layout.shape.back();
  x.layout.strides[1] = x.layout.strides.back();
  x.layout.shape.pop_back();
  x.layout.strides.pop_back();
  return x;
}

// Where an array that it makes has its channels last, they are padded to whole vectors. None has a
// stride that would map neighbouring rows to the same cache sets.
template <class T>
struct Padder {
  // `x` with `low` zeros before and `high` zeros after each spatial dimension. It is `x` itself if
  // that needs no padding and has a suitable layout.
  Array<const T> padded(const Array<const T>& x, const ir::Dims& low, const ir::Dims& high,
                        bool channels_last) const;
  // Where to compute `result`: an array of `shape`, which may be larger, with its channels last.
  // It is `result` itself if that is such an array.
  Array<T> output_for(const Array<T>& result, const ir::Dims& shape) const;
  // Copies what was computed there into `result`, unless the two are the same.
  void copy_out(const Array<T>& output, const Array<T>& result) const;

  Array<T> uninitialised(const ir::Dims& shape, bool channels_last) const;

  const Transposer& transposer;
  const Threads& threads;
};

}  // namespace tarry::cpu
