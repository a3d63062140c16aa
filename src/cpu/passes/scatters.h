// Makes the work of an indexed update follow the elements that it touches.
#pragma once

#include "ir/graph.h"

namespace tarry::cpu {

// The gradient of a slice or of a gather is zeros with a small part replaced. Adding it to a sum
// becomes an update of that part of the sum.
ir::Graph accumulate_in_place(ir::Graph graph);

// Turns a Scatter into a ScatterInto in two cases. If it updates a view that is then written back,
// it works on the view's base. If it adds rows that are gathered and perhaps scaled, as a graph
// network's messages are, it reads them from their table.
ir::Graph fuse_scatters(ir::Graph graph);

}  // namespace tarry::cpu
