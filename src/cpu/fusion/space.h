// The iteration space of one fused loop nest, and the affine accesses made within it.
// An axis is a row axis or a column axis. Rows are independent and run in parallel. Each row makes
// one or more passes, its stages, over all the columns. A reduction folds the values of one stage
// into one value for the row, which later stages can use. A softmax, for instance, has three
// stages: the maximum, the sum, and the division. A space starts with row axes only, and is divided
// into rows and columns when a reduction or a store first needs that.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace tarry::cpu {

struct Axis {
  int64_t extent = 1;
  bool column = false;
  bool unrolled = false;  // a tiny row axis, for which the body is copied instead of looped
};

// Which element of a value each iteration uses: its row-major position is `offset` plus the sum of
// each index times its stride.
struct Access {
  ir::Dims strides;  // one per axis
  int64_t offset = 0;
  ir::ValueId shift = ir::kNoValue;  // a runtime scalar to add

  bool operator==(const Access&) const = default;
};

// An access's number, which stays valid while axes are split and added.
using AccessId = int;

class Space {
 public:
  // The access of a rank-0 value.
  static constexpr AccessId kFixed = 0;

  // One axis for each dimension of `order` whose extent is not 1.
  Space(const ir::Dims& shape, const ir::Dims& order, ir::Sizes sizes);

  const std::vector<Axis>& axes() const { return axes_; }
  const Access& operator[](AccessId id) const { return accesses_[id]; }
  int64_t iterations() const;

  // The access of a region whose shape is the one that the space was made with. Must come before
  // any call that splits an axis.
  AccessId enter(const ir::Strided& region, ir::ValueId shift = ir::kNoValue);

  using Compose = decltype(&ir::compose);

  // From the access of a view, gives the access of its base, if that is affine. May split axes to
  // make it so.
  std::optional<AccessId> through(AccessId access, const ir::Strided& view,
                                  ir::ValueId shift = ir::kNoValue, Compose compose = ir::compose);

  // From the access of a reduction's result, gives the access of its operand, if the columns are or
  // can be made the reduced elements. Changes nothing if it fails.
  std::optional<AccessId> through_reduction(AccessId access, const ir::Dims& operand_shape,
                                            const ir::Dims& reduced_dims);

  // Whether a value of `numel` elements can be stored from this nest: each element must belong to
  // exactly one iteration, or to exactly one row. May divide the space to make it so.
  bool make_storable(AccessId access, int64_t numel);

  // How often a value with this access is computed, once hoisted out of the loops that it ignores.
  int64_t evaluations(AccessId access) const;

 private:
  AccessId intern(Access access);
  void split(int axis, int64_t inner);
  ir::Strided as_strided(AccessId access) const;
  int64_t columns() const;
  // The product of the extents of the axes along which `access` does not move.
  int64_t ignored(AccessId access, bool count_unrolled) const;
  // Whether it moves along every row axis and no column axis.
  bool is_per_row(AccessId access) const;
  bool divide(AccessId per_row, bool take_unrolled);

  bool sizes_vary_;
  ir::Dims source_dims_;  // the dimension that each of the first axes came from
  std::vector<Axis> axes_;
  std::vector<Access> accesses_;
};

}  // namespace tarry::cpu
