#include "cpu/fusion/space.h"

#include <algorithm>

#include "ir/choices.h"

namespace tarry::cpu {
namespace {

// A space of more than kSmallSpace iterations is not divided into fewer rows than this, which would
// leave threads idle.
constexpr int64_t kMinRows = 4;
constexpr int64_t kSmallSpace = int64_t{1} << 15;
// Only for reserving memory.
constexpr size_t kUsualAccesses = 4;

}  // namespace

Space::Space(const ir::Dims& shape, const ir::Dims& order, ir::Sizes sizes)
    : sizes_vary_(sizes != ir::Sizes::Fixed) {
  axes_.reserve(order.size() + 1);
  accesses_.reserve(kUsualAccesses);
  for (int64_t dim : order) {
    if (shape[dim] == 1) continue;
    source_dims_.push_back(dim);
    axes_.push_back({shape[dim]});
  }
  if (sizes != ir::Sizes::VaryingAndTiny && axes_.size() > 1)
    axes_.back().unrolled = ir::choose_if(axes_.back().extent <= ir::kTinyExtent);
  accesses_.push_back({ir::Dims(axes_.size())});
}

int64_t Space::iterations() const { return ignored(kFixed, true); }

int64_t Space::columns() const {
  int64_t count = 1;
  for (const Axis& axis : axes_) count *= axis.column ? axis.extent : 1;
  return count;
}

int64_t Space::ignored(AccessId access, bool count_unrolled) const {
  int64_t count = 1;
  for (size_t a = 0; a < axes_.size(); ++a) {
    const bool counted = count_unrolled || !axes_[a].unrolled;
    if (counted && accesses_[access].strides[a] == 0) count *= axes_[a].extent;
  }
  return count;
}

AccessId Space::intern(Access access) {
  const auto found = std::ranges::find(accesses_, access);
  const auto id = static_cast<AccessId>(found - accesses_.begin());
  if (found == accesses_.end()) accesses_.push_back(std::move(access));
  return id;
}

AccessId Space::enter(const ir::Strided& region, ir::ValueId shift) {
  return intern({ir::permuted(region.strides, source_dims_), region.offset, shift});
}

// Makes two axes of one, of which the second has the extent `inner`.
void Space::split(int axis, int64_t inner) {
  Axis outer = axes_[axis];
  outer.extent /= inner;
  outer.unrolled = false;
  axes_[axis].extent = inner;
  axes_.insert(axes_.begin() + axis, outer);
  for (Access& access : accesses_) {
    access.strides.insert(access.strides.begin() + axis, access.strides[axis] * inner);
  }
}

ir::Strided Space::as_strided(AccessId access) const {
  ir::Strided view{{}, accesses_[access].strides, accesses_[access].offset};
  view.shape.reserve(axes_.size());
  for (const Axis& axis : axes_) view.shape.push_back(axis.extent);
  return view;
}

std::optional<AccessId> Space::through(AccessId access, const ir::Strided& view, ir::ValueId shift,
                                       Compose compose) {
  for (;;) {
    ir::Composition both = compose(as_strided(access), view);
    if (both.outcome == ir::Composition::NotAffine) return std::nullopt;
    if (both.outcome == ir::Composition::Affine) {
      return intern({std::move(both.result.strides), both.result.offset, shift});
    }
    split(both.split_axis, both.split_size);
  }
}

bool Space::is_per_row(AccessId access) const {
  for (size_t a = 0; a < axes_.size(); ++a) {
    const bool moves = accesses_[access].strides[a] != 0;
    if (!axes_[a].unrolled && moves == axes_[a].column) return false;
  }
  return true;
}

// Makes columns of the axes that `per_row` ignores, unless that leaves too few rows.
bool Space::divide(AccessId per_row, bool take_unrolled) {
  const int64_t rows = iterations() / ignored(per_row, true);
  const bool too_few = sizes_vary_ ? rows == 1 : rows < kMinRows && iterations() > kSmallSpace;
  if (ir::choose(too_few)) return false;
  for (size_t a = 0; a < axes_.size(); ++a) {
    if (accesses_[per_row].strides[a] != 0 || (axes_[a].unrolled && !take_unrolled)) continue;
    axes_[a].column = true;
    axes_[a].unrolled = false;
  }
  return true;
}

std::optional<AccessId> Space::through_reduction(AccessId access, const ir::Dims& operand_shape,
                                                 const ir::Dims& reduced_dims) {
  const int64_t length = ir::product(ir::permuted(operand_shape, reduced_dims));
  Space next = *this;
  // With no columns yet, the axes that the result is broadcast along become the columns if they
  // have the right size. Otherwise a new axis does.
  if (columns() == 1) {
    if (ignored(access, true) == length || ignored(access, false) == length) {
      if (!next.divide(access, ignored(access, true) == length)) return std::nullopt;
    } else {
      next.axes_.push_back({.extent = length, .column = true});
      for (Access& each : next.accesses_) each.strides.push_back(0);
    }
  }
  if (next.columns() != length || !next.is_per_row(access)) return std::nullopt;

  // First address the operand as if its reduced dimensions came last. Then go through the
  // transpose that puts them there.
  Access flat = next.accesses_[access];
  flat.offset *= length;
  int64_t unit = 1;
  for (size_t a = next.axes_.size(); a-- > 0;) {
    flat.strides[a] = next.axes_[a].column ? unit : flat.strides[a] * length;
    if (next.axes_[a].column) unit *= next.axes_[a].extent;
  }
  ir::Dims order;
  for (int64_t d = 0; d < std::ssize(operand_shape); ++d) {
    if (std::ranges::count(reduced_dims, d) == 0) order.push_back(d);
  }
  order.insert(order.end(), reduced_dims.begin(), reduced_dims.end());
  const auto operand =
      next.through(next.intern(std::move(flat)), ir::transposed(operand_shape, order));
  if (operand) *this = std::move(next);
  return operand;
}

bool Space::make_storable(AccessId access, int64_t numel) {
  ir::Strided visited = as_strided(access);
  for (size_t a = 0; a < axes_.size(); ++a) {
    if (visited.strides[a] == 0) visited.shape[a] = 1;
  }
  if (ir::product(visited.shape) != numel || !visited.is_dense()) return false;
  if (ignored(access, false) == 1) return true;
  if (columns() > 1) return is_per_row(access);
  // The value is broadcast, so it must be stored once a row. But if the innermost axis became a row
  // axis, every other access of the nest would become strided.
  return accesses_[access].strides.back() == 0 && divide(access, true);
}

// From the innermost loop outwards: it is hoisted past the loops that it ignores, until the first
// that it depends on. It runs in every loop outside that.
int64_t Space::evaluations(AccessId access) const {
  int64_t count = 1;
  bool inside = false;
  for (bool column : {true, false}) {
    for (size_t a = axes_.size(); a-- > 0;) {
      if (axes_[a].column != column) continue;
      const bool moves = accesses_[access].strides[a] != 0;
      if (moves || (inside && !axes_[a].unrolled)) count *= axes_[a].extent;
      inside |= moves;
    }
  }
  return count;
}

}  // namespace tarry::cpu
