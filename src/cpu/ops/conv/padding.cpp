#include "cpu/ops/conv/padding.h"

#include <cstring>

#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;

// Rows that are a multiple of this apart fall into only a few sets of L1, and evict each other.
constexpr int64_t kAliasingBytes = 1024;
// In vector instructions, for a copy that may have to transpose.
constexpr double kWorkPerElement = 0.4;

Dims order_of(const Dims& shape, bool channels_last) {
  return ir::WindowAttrs{.channels_last = channels_last}.order(static_cast<int>(shape.size()));
}

}  // namespace

template <class T>
Array<T> Padder<T>::uninitialised(const Dims& shape, bool channels_last) const {
  const Dims order = order_of(shape, channels_last);
  Dims strides(shape.size());
  int64_t size = 1;
  for (size_t i = order.size(); i-- > 0;) {
    if (size * sizeof(T) % kAliasingBytes == 0) size = conflict_free_stride<T>(size);
    strides[order[i]] = size;
    size *= round_up(shape[order[i]], channels_last && order[i] == 1 ? transposer.lanes : 1);
  }
  runtime::BufferRef buffer = runtime::allocate(size * sizeof(T));
  T* const data = reinterpret_cast<T*>(buffer->data());
  return {data, {shape, std::move(strides)}, std::move(buffer)};
}

template <class T>
Array<const T> Padder<T>::padded(const Array<const T>& x, const Dims& low, const Dims& high,
                                 bool channels_last) const {
  const ir::Strided& from = x.layout;
  Dims shape = from.shape;
  Dims before(shape.size());
  for (size_t d = 0; d < low.size(); ++d) {
    shape[d + 2] += low[d] + high[d];
    before[d + 2] = low[d];
  }
  const bool suits = channels_last ? from.strides[1] == 1 && shape[1] % transposer.lanes == 0
                                   : from.strides[1] * sizeof(T) % kAliasingBytes != 0;
  if (shape == from.shape && suits) return x;

  // A slice has one index of the batch and one of `dim`, which is the next outermost in the copy.
  // Each is cleared and then filled while it is in the cache.
  const Array<T> copy = uninitialised(shape, channels_last);
  const Dims& to = copy.layout.strides;
  const int dim = channels_last ? 2 : 1;
  Dims slice = from.shape;
  slice[0] = slice[dim] = 1;
  const StridedCopy fill_slice(slice, from.strides, to);
  int64_t data_start = 0;  // within a slice
  for (int d = 2; d < std::ssize(shape); ++d) data_start += d == dim ? 0 : before[d] * to[d];
  // If the data has no gaps for padding, its own memory need not be cleared first.
  const ir::Strided data{slice, to};
  const int64_t dense_length = data.is_dense() ? data.span() : 0;
  const auto make_slice = [&](int64_t image, int64_t index) {
    T* const target = copy.data + image * to[0] + index * to[dim];
    const int64_t source = index - before[dim];
    const bool is_padding = source < 0 || source >= from.shape[dim];
    const int64_t data_end = data_start + (is_padding ? 0 : dense_length);
    std::memset(target, 0, data_start * sizeof(T));
    std::memset(target + data_end, 0, (to[dim] - data_end) * sizeof(T));
    if (is_padding) return;
    fill_slice.run(transposer, x.data + image * from.strides[0] + source * from.strides[dim],
                   target + data_start);
  };
  run_ranges(threads, shape[0] * shape[dim], kWorkPerElement * static_cast<double>(to[dim]),
             [&](int64_t start, int64_t end) {
               for (int64_t s = start; s < end; ++s) make_slice(s / shape[dim], s % shape[dim]);
             });
  return copy.read();
}

template <class T>
Array<T> Padder<T>::output_for(const Array<T>& result, const Dims& shape) const {
  const bool suits = result.layout.shape == shape && result.layout.strides[1] == 1 &&
                     shape[1] % transposer.lanes == 0;
  return suits ? result : uninitialised(shape, true);
}

// A slice is one row of an image if the result has its channels last, and otherwise a vector's
// worth of its channels, which the transposer can take whole.
template <class T>
void Padder<T>::copy_out(const Array<T>& output, const Array<T>& result) const {
  if (output.data == result.data) return;
  const Dims& shape = result.layout.shape;
  const int dim = result.layout.strides[1] == 1 ? 2 : 1;
  const int64_t thickness = dim == 1 ? transposer.lanes : 1;
  const int64_t slices = ceil_div(shape[dim], thickness);  // of each image
  const auto copy_of_thickness = [&](int64_t extent) {
    Dims slice = shape;
    slice[0] = 1;
    slice[dim] = extent;
    return StridedCopy(slice, output.layout.strides, result.layout.strides);
  };
  const StridedCopy whole = copy_of_thickness(thickness);
  const StridedCopy last = copy_of_thickness(shape[dim] - (slices - 1) * thickness);
  const auto copy_slice = [&](int64_t image, int64_t slice) {
    const auto start_in = [&](const Array<T>& x) {
      return x.data + image * x.layout.strides[0] + slice * thickness * x.layout.strides[dim];
    };
    const StridedCopy& copy = slice + 1 < slices ? whole : last;
    copy.run<T>(transposer, start_in(output), start_in(result));
  };
  const int64_t elements = ir::product(shape) / (shape[0] * slices);
  run_ranges(threads, shape[0] * slices, kWorkPerElement * static_cast<double>(elements),
             [&](int64_t start, int64_t end) {
               for (int64_t s = start; s < end; ++s) copy_slice(s / slices, s % slices);
             });
}

template struct Padder<uint16_t>;
template struct Padder<float>;
template struct Padder<double>;

}  // namespace tarry::cpu
