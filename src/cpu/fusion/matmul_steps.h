// Brings two kinds of nest next to the matmul or convolution that they belong to.
//
// Its preparing steps compute only its weights, from inputs alone. They come just before it, and
// are skipped while a packed copy of those weights is kept.
//
// Its epilogue is the first nest to read its result, if that goes through the result element by
// element. It comes just after, and can run on each block of the result as that is finished.
#pragma once

#include <optional>
#include <vector>

#include "cpu/fusion/fusion.h"

namespace tarry::cpu {

inline bool is_matmul(const ir::Node& node) {
  return node.prim == ir::Prim::Matmul || node.prim == ir::Prim::QuantizedMatmul;
}

// How many of the node's operands, from operand 1 on, are weights that it packs.
size_t weight_count(const ir::Node& node);

// What a matmul's weights are computed from.
struct Lineage {
  std::vector<ir::ValueId> inputs;  // the largest comes first
  std::vector<int> runtime_scalars;
  std::vector<ir::ValueId> computed;
  // Equal for equal computations on the corresponding inputs and runtime scalars, in any program.
  std::vector<int64_t> signature;
};

// Gives nothing if they depend on a routine or a host call, or on very many nodes.
std::optional<Lineage> lineage_of(const ir::Graph& graph, const ScheduledStep& matmul);

std::vector<ScheduledStep> arrange_around_matmuls(const ir::Graph& graph,
                                                  std::vector<ScheduledStep> steps);

// Whether the step is a matmul, and the next one with its preparing steps has the same left-hand
// matrix, as a layer's queries, keys and values do. Horizontal fusion makes them one step.
bool fuses_with_next_matmul(const ir::Graph& graph, std::span<const ScheduledStep> steps, size_t s);

inline bool is_epilogue(const ScheduledStep& step) { return step.nest && step.nest->block; }

}  // namespace tarry::cpu
