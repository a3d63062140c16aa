// From our IR to XLA's operations.
#pragma once

#include "hlo/module.h"
#include "ir/graph.h"

namespace tarry::hlo {

// A parameter that holds some of the run-time words, each converted to `dtype`.
struct WordVector {
  ir::DType dtype;
  std::vector<int> words;
};

struct Translation {
  Module module;
  std::vector<int> inputs;          // the first parameters, by the index of their Input
  std::vector<WordVector> vectors;  // the rest
};

// The type in which a product takes operands that are halves. It always sums them in float32.
enum class Halves : uint8_t { AsStored, Widened };

// The results are the graph's outputs. Checks are left out, and host calls become custom calls.
// If `flat`, parameters and results have one dimension, so that any program can take any buffer.
Translation translate(const ir::Graph& graph, bool flat, Halves halves = Halves::AsStored);

}  // namespace tarry::hlo
