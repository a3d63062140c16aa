// Many models repeat each head of their keys and values for the query heads that share it, which
// copies the whole cache. Attention can read the shared heads where they lie.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

ir::Graph share_repeated_heads(ir::Graph graph);

}  // namespace tarry::cpu
