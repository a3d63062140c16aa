// The rewrites of a graph for this engine, in the order in which schedule.cpp lists them.
#pragma once

#include "cpu/support/host.h"

namespace tarry::cpu {

// Quantisation reaches us as ordinary ops: 8-bit integers are converted, a zero point is
// subtracted, and a scale is applied, with views in between. A Matmul or GroupedMatmul whose
// right-hand matrix is computed so becomes a QuantizedMatmul, which reads the integers. If the
// left-hand matrix is too, with one scale for each row, integers are multiplied.
ir::Graph find_quantized_matmuls(ir::Graph graph);

// Joins the thin matmuls of a loop over a recurrent cell, where they do not depend on each other.
// a0 @ b, a1 @ b, ... become rows of one matmul, and a0 @ b0 + a1 @ b1 + ... becomes one matmul
// with a greater K.
ir::Graph join_matmuls(ir::Graph graph);

// Batches of tiny matrices, and of outer products, have less arithmetic than it costs to start a
// tile. They become multiplications and sums, which then fuse with their neighbours.
ir::Graph loop_tiny_matmuls(ir::Graph graph);

// A weight that autocast rounds is read in float32, and rounded as it is packed. Convolutions of
// 16-bit floats are widened to float32 where that is quicker, and so are attention's masks.
ir::Graph adapt_half_matmuls(ir::Graph graph, const Target& target);

// Stores images with their channels last from one convolution to the next, through all the ops
// between them, wherever that saves more transposing than it causes. Inputs and outputs keep their
// layouts.
ir::Graph carry_channels_last(ir::Graph graph);

// The gradient of a slice or of a gather is zeros with a small part replaced. Adding it to a sum
// becomes an update of that part of the sum.
ir::Graph accumulate_in_place(ir::Graph graph);

// Turns a Scatter into a ScatterInto in two cases. If it updates a view that is then written back,
// it works on the view's base. If it adds rows that are gathered and perhaps scaled, as a graph
// network's messages are, it reads them from their table.
ir::Graph fuse_scatters(ir::Graph graph);

// Many models repeat each head of their keys and values for the query heads that share it, which
// copies the whole cache. Attention reads the shared heads where they lie instead.
ir::Graph share_repeated_heads(ir::Graph graph);

// A reduction over a tiny extent becomes pointwise ops. Threads divide a nest only by its results,
// so a long reduction with few results becomes two: the first gives many partial results, in
// parallel, and the second combines them.
ir::Graph reshape_reductions(ir::Graph graph);

// For a compiled model, which has no library, and before all those: rewrites the sorts, running
// sums, poolings and matmuls that the engine's routines would not take as they are.
ir::Graph avoid_the_library(ir::Graph graph);

}  // namespace tarry::cpu
