#include "cpu/ops/conv/padding.h"

#include <cstring>

#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;

constexpr int64_t kAliasingBytes = 1024;

Dims order_of(const Dims& shape, bool channels_last) {
  return ir::WindowAttrs{.channels_last = channels_last}.order(static_cast<int>(shape.size()));
}

}  // namespace

template <class T>
Array<T> Padder<T>::blank(const Dims& shape, bool channels_last) const {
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

  // A slice is cleared and then filled while it is in the cache.
  const Array<T> canvas = blank(shape, channels_last);
  const Dims& to = canvas.layout.strides;
  const int dim = channels_last ? 2 : 1;
  Dims slice = from.shape;
  slice[0] = slice[dim] = 1;
  const Rearrangement filling(slice, from.strides, to);
  int64_t corner = 0;
  for (int d = 2; d < std::ssize(shape); ++d) corner += d == dim ? 0 : before[d] * to[d];
  const ir::Strided filled{slice, to};
  const int64_t covered = filled.is_dense() ? filled.span() : 0;
  run_ranges(threads, shape[0] * shape[dim], 0.4 * static_cast<double>(to[dim]),
             [&](int64_t start, int64_t end) {
               for (int64_t s = start; s < end; ++s) {
                 T* const target = canvas.data + s / shape[dim] * to[0] + s % shape[dim] * to[dim];
                 const int64_t i = s % shape[dim] - before[dim];
                 const bool is_margin = i < 0 || i >= from.shape[dim];
                 const int64_t after = corner + (is_margin ? 0 : covered);
                 std::memset(target, 0, corner * sizeof(T));
                 std::memset(target + after, 0, (to[dim] - after) * sizeof(T));
                 if (is_margin) continue;
                 const T* source =
                     x.data + s / shape[dim] * from.strides[0] + i * from.strides[dim];
                 filling.run(transposer, source, target + corner);
               }
             });
  return canvas.read();
}

template <class T>
Array<T> Padder<T>::output_for(const Array<T>& result, const Dims& shape) const {
  const bool suits = result.layout.shape == shape && result.layout.strides[1] == 1 &&
                     shape[1] % transposer.lanes == 0;
  return suits ? result : blank(shape, true);
}

template <class T>
void Padder<T>::deliver(const Array<T>& from, const Array<T>& to) const {
  if (from.data == to.data) return;
  const Dims& shape = to.layout.shape;
  const int dim = to.layout.strides[1] == 1 ? 2 : 1;
  const int64_t unit = dim == 1 ? transposer.lanes : 1;
  const int64_t units = ceil_div(shape[dim], unit);
  const auto part = [&](int64_t extent) {
    Dims slice = shape;
    slice[0] = 1;
    slice[dim] = extent;
    return Rearrangement(slice, from.layout.strides, to.layout.strides);
  };
  const Rearrangement whole = part(unit);
  const Rearrangement last = part(shape[dim] - (units - 1) * unit);
  const int64_t each = ir::product(shape) / (shape[0] * units);
  run_ranges(threads, shape[0] * units, 0.4 * static_cast<double>(each),
             [&](int64_t start, int64_t end) {
               for (int64_t s = start; s < end; ++s) {
                 const auto place = [&](const auto& x) {
                   return x.data + s / units * x.layout.strides[0] +
                          s % units * unit * x.layout.strides[dim];
                 };
                 (s % units + 1 < units ? whole : last)
                     .template run<T>(transposer, place(from), place(to));
               }
             });
}

template struct Padder<float>;
template struct Padder<double>;

}  // namespace tarry::cpu
