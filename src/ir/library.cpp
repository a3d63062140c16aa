#include "ir/library.h"

#include <algorithm>

#include "ir/strided.h"

namespace tarry::ir {

Dims ScatterAttrs::pack() const {
  Dims attrs{dim, static_cast<int64_t>(combine), picks, scale, alpha, shift, target.offset};
  for (const Dims* list : {&target.shape, &target.strides})
    attrs.insert(attrs.end(), list->begin(), list->end());
  return attrs;
}

ScatterAttrs ScatterAttrs::unpack(const Dims& attrs) {
  const auto shape = attrs.begin() + 7;
  const auto strides = shape + (attrs.end() - shape) / 2;
  return {.dim = attrs[0],
          .combine = static_cast<Combine>(attrs[1]),
          .picks = attrs[2] != 0,
          .scale = attrs[3] != 0,
          .alpha = attrs[4] != 0,
          .shift = attrs[5] != 0,
          .target = {{shape, strides}, {strides, attrs.end()}, attrs[6]}};
}

Dims WindowAttrs::pack() const {
  Dims attrs{groups, transposed, ceil_mode, channels_last, wanted};
  for (const Dims* list : {&size, &stride, &padding, &dilation, &output_padding}) {
    attrs.push_back(std::ssize(*list));
    attrs.insert(attrs.end(), list->begin(), list->end());
  }
  return attrs;
}

WindowAttrs WindowAttrs::unpack(const Dims& attrs) {
  WindowAttrs w{.groups = attrs[0],
                .transposed = attrs[1] != 0,
                .ceil_mode = attrs[2] != 0,
                .channels_last = attrs[3] != 0,
                .wanted = attrs[4]};
  auto next = attrs.begin() + 5;
  for (Dims* list : {&w.size, &w.stride, &w.padding, &w.dilation, &w.output_padding}) {
    const int64_t length = *next++;
    list->assign(next, next + length);
    next += length;
  }
  return w;
}

Dims WindowAttrs::order(int rank) const {
  Dims order = all_dims(rank);
  if (channels_last && rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Dims AttentionAttrs::order(int rank) const {
  Dims order = all_dims(rank);
  if (!heads_first || rank < 4) std::swap(order[1], order[2]);
  return order;
}

}  // namespace tarry::ir
