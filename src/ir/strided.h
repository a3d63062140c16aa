// The algebra of strided views: the one meaning that every movement op has.
#pragma once

#include <cstdint>

#include "ir/type.h"

namespace tarry::ir {

// Maps an index within `shape` to the position `offset + index . strides`. No stride is negative.
struct Strided {
  Dims shape;
  Dims strides;
  int64_t offset = 0;

  bool operator==(const Strided&) const = default;

  // One past the furthest position, not counting `offset`.
  int64_t span() const;
  // Whether it visits consecutive positions in order.
  bool is_contiguous() const;
  // Whether it visits consecutive positions once each, in any order.
  bool is_dense() const;
  // Whether it surely visits no position twice.
  bool is_injective() const;
};

// 0, 1, ... rank - 1.
Dims all_dims(int rank);

Dims row_major_strides(const Dims& shape);

// Dimensions from the largest stride to the smallest, ties in their own order.
Dims memory_order(const Dims& strides);

Dims permuted(const Dims& dims, const Dims& order);
Dims inverse(const Dims& order);

// A row-major array of this shape, seen with its dimensions in this order.
Strided transposed(const Dims& shape, const Dims& order);
// An array of this shape whose dimensions lie in this order, from the outermost.
Strided laid_out(const Dims& shape, const Dims& order);

// The same positions in the same order, in as few dimensions as possible.
Strided coalesce(const Strided& view);

struct Composition {
  enum Outcome : uint8_t { Affine, NeedsSplit, NotAffine };
  Outcome outcome = NotAffine;
  Strided result;          // if Affine
  int split_axis = 0;      // if NeedsSplit: this axis of the outer view, divided in two so that
  int64_t split_size = 0;  // the inner part has this extent, brings it closer to Affine
};

// `outer` addresses the row-major elements of `inner`. Gives the view that does both at once.
Composition compose(const Strided& outer, const Strided& inner);
// The same, for a caller that can do without. It is NotAffine if that was the choice (choices.h).
Composition compose_if_chosen(const Strided& outer, const Strided& inner);

// False only if the two surely share no position.
bool may_overlap(const Strided& a, const Strided& b);

}  // namespace tarry::ir
