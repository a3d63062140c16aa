// The primitives whose work depends on the values of their operands, for backends that need fixed
// sizes.
#pragma once

#include "ir/builder.h"

namespace tarry::ir {

inline bool is_ragged(Prim prim) {
  return prim == Prim::GroupedMatmul || prim == Prim::RaggedAttention || prim == Prim::MarkLeast;
}

// Writes such a node in other primitives. `operands` are in `builder`, and `node` need not be.
ValueId with_fixed_sizes(Builder& builder, const Node& node, const ValueIds& operands);

}  // namespace tarry::ir
