#include "ir/strided.h"

#include <algorithm>
#include <numeric>

#include "ir/choices.h"

namespace tarry::ir {
namespace {

Strided sorted(const Strided& view) {
  const Dims order = memory_order(view.strides);
  return coalesce({permuted(view.shape, order), permuted(view.strides, order), view.offset});
}

// Whether `distance` is a sum of multiples of the strides from `dim` on, each multiple smaller
// in magnitude than its extent. `view` is sorted and injective, so two multiples can work.
bool reaches(const Strided& view, size_t dim, int64_t distance) {
  distance = std::abs(distance);
  if (distance == 0) return true;
  if (dim == view.shape.size()) return false;
  const int64_t stride = view.strides[dim];
  const int64_t whole = std::min(distance / stride, view.shape[dim]);
  // Sizes with another quotient may have any remainder, so no plan for many sizes spans two.
  if (stride > 1 && whole < view.shape[dim] && choose(whole) != whole) return true;
  for (int64_t steps : {whole, whole + 1}) {
    if (steps < view.shape[dim] && reaches(view, dim + 1, distance - steps * stride)) return true;
  }
  return false;
}

}  // namespace

int64_t Strided::span() const {
  int64_t last = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 0) return 0;
    last += (shape[d] - 1) * strides[d];
  }
  return last + 1;
}

bool Strided::is_contiguous() const {
  int64_t expected = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] != 1 && strides[d] != expected) return false;
    expected *= shape[d];
  }
  return true;
}

bool Strided::is_dense() const { return span() == product(shape) && is_injective(); }

bool Strided::is_injective() const {
  if (is_contiguous()) return true;
  const Strided view = sorted(*this);
  int64_t reach = 0;
  for (size_t d = view.shape.size(); d-- > 0;) {
    if (view.strides[d] <= reach) return false;
    reach += (view.shape[d] - 1) * view.strides[d];
  }
  return true;
}

Dims all_dims(int rank) {
  Dims dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= shape[d];
  }
  return strides;
}

Dims memory_order(const Dims& strides) {
  Dims order = all_dims(static_cast<int>(strides.size()));
  std::ranges::sort(order, [&](int64_t a, int64_t b) {
    return strides[a] != strides[b] ? strides[a] > strides[b] : a < b;
  });
  return order;
}

Dims permuted(const Dims& dims, const Dims& order) {
  Dims result(order.size());
  for (size_t d = 0; d < order.size(); ++d) result[d] = dims[order[d]];
  return result;
}

Dims inverse(const Dims& order) {
  Dims result(order.size());
  for (size_t d = 0; d < order.size(); ++d) result[order[d]] = static_cast<int64_t>(d);
  return result;
}

Strided transposed(const Dims& shape, const Dims& order) {
  return {permuted(shape, order), permuted(row_major_strides(shape), order)};
}

Strided laid_out(const Dims& shape, const Dims& order) {
  return transposed(permuted(shape, order), inverse(order));
}

Strided coalesce(const Strided& view) {
  Strided result{.offset = view.offset};
  result.shape.reserve(view.shape.size());
  result.strides.reserve(view.shape.size());
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 1) continue;
    if (!result.shape.empty() && result.strides.back() == view.shape[d] * view.strides[d]) {
      result.shape.back() *= view.shape[d];
      result.strides.back() = view.strides[d];
    } else {
      result.shape.push_back(view.shape[d]);
      result.strides.push_back(view.strides[d]);
    }
  }
  return result;
}

// Writes the offset and each stride of `outer` in the mixed radix of `inner`'s shape. The
// composition is affine if no digit can ever carry into the next.
Composition compose(const Strided& outer, const Strided& inner) {
  const Strided radix = coalesce(inner);
  const size_t axes = outer.shape.size();
  Strided result{outer.shape, Dims(axes, 0), radix.offset};
  int64_t unit = 1;
  for (size_t j = radix.shape.size(); j-- > 0; unit *= radix.shape[j]) {
    const int64_t base = radix.shape[j];
    int64_t furthest = outer.offset / unit % base;
    result.offset += furthest * radix.strides[j];
    for (size_t axis = 0; axis < axes; ++axis) {
      const int64_t extent = outer.shape[axis];
      const int64_t digit = extent == 1 ? 0 : outer.strides[axis] / unit % base;
      if (digit * (extent - 1) >= base && base % digit == 0 && extent % (base / digit) == 0) {
        return {Composition::NeedsSplit, {}, static_cast<int>(axis), base / digit};
      }
      furthest += digit * (extent - 1);
      result.strides[axis] += digit * radix.strides[j];
    }
    if (furthest >= base) return {};
  }
  return {Composition::Affine, std::move(result)};
}

Composition compose_if_chosen(const Strided& outer, const Strided& inner) {
  Composition both = compose(outer, inner);
  // A view of one dimension composes at every size.
  if (Choices::active == nullptr || coalesce(inner).shape.size() <= 1) return both;
  return choose_if(both.outcome != Composition::NotAffine) ? both : Composition{};
}

bool may_overlap(const Strided& a, const Strided& b) {
  if (a.span() == 0 || b.span() == 0) return false;
  if (a.offset + a.span() <= b.offset || b.offset + b.span() <= a.offset) return false;
  // Interleaved views are told apart when one injective pattern of strides holds both.
  Strided hull = sorted(a);
  const Strided other = sorted(b);
  for (size_t d = 0; d < other.shape.size(); ++d) {
    if (other.strides[d] == 0) continue;
    if (d > 0 && other.strides[d] == other.strides[d - 1]) return true;
    const auto same = std::ranges::find(hull.strides, other.strides[d]);
    if (same == hull.strides.end()) {
      hull.shape.push_back(other.shape[d]);
      hull.strides.push_back(other.strides[d]);
    } else {
      int64_t& extent = hull.shape[same - hull.strides.begin()];
      extent = std::max(extent, other.shape[d]);
    }
  }
  return !hull.is_injective() || reaches(sorted(hull), 0, a.offset - b.offset);
}

}  // namespace tarry::ir
