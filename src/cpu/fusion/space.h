// The iteration space of one fused loop nest, and the affine accesses made within it.
//
// An axis is a row axis or a column axis. Rows are independent and run in parallel. Each row runs
// stages over all the columns, and a reduction folds one stage's values into a value of the row.
// Until something needs the distinction, the space is undivided and has only rows.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace tarry::cpu {

struct Axis {
  int64_t extent = 1;
  bool column = false;
  bool unrolled = false;  // a tiny row axis, whose iterations share what does not depend on it
};

// The row-major position within a value that each iteration touches.
struct Access {
  ir::Dims strides;  // one per axis
  int64_t offset = 0;
  ir::ValueId shift = ir::kNoValue;  // a run-time word to add

  bool operator==(const Access&) const = default;
};

// Accesses are named by number, which stays valid while axes are split and added.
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

  // Given the access of a view, that of what it views. Splits axes if that helps.
  std::optional<AccessId> through(AccessId access, const ir::Strided& view,
                                  ir::ValueId shift = ir::kNoValue);

  // Given the access of a reduction, that of its operand. Changes nothing if it fails.
  std::optional<AccessId> through_reduction(AccessId access, const ir::Dims& operand_shape,
                                            const ir::Dims& reduced_dims);

  // Whether each of `numel` elements is visited once, by a row or by an iteration, so that the
  // value can be stored from here. May divide the space.
  bool make_storable(AccessId access, int64_t numel);

  // How often a value with this access is computed, once hoisted out of the loops that it ignores.
  int64_t evaluations(AccessId access) const;

 private:
  AccessId intern(Access access);
  void split(int axis, int64_t inner);
  ir::Strided as_strided(AccessId access) const;
  int64_t columns() const;
  // The extent of the axes that `access` ignores.
  int64_t ignored(AccessId access, bool count_unrolled) const;
  bool is_per_row(AccessId access) const;
  bool divide(AccessId per_row, bool take_unrolled);

  bool sizes_vary_;
  ir::Dims source_dims_;
  std::vector<Axis> axes_;
  std::vector<Access> accesses_;
};

}  // namespace tarry::cpu
