// From our IR to XLA's operations.
#pragma once

#include "hlo/module.h"
#include "ir/scalars.h"

namespace tarry::hlo {

// A parameter that holds some of what the host computes from the runtime scalars, each converted to
// `dtype`.
struct ScalarVector {
  ir::DType dtype;
  std::vector<int> places;  // among the host's scalars
};

struct Translation {
  Module module;
  std::vector<int> inputs;            // the first parameters, by the index of their Input
  std::vector<ScalarVector> vectors;  // the rest
  ir::HostScalars scalars;
};

struct Options {
  Target target;
  // Whether sharded parameters and results are padded to whole tiles, as their buffers are.
  bool pads = false;
  // By output: the index of the Input whose shape, sharding and memory it takes, or -1.
  std::vector<int64_t> replaces;
  // Whether a failed check fills the results with NaN, or with the least integer. Otherwise checks
  // are left out.
  bool marks_failures = false;
};

// The results are the graph's outputs. Host calls become custom calls.
Translation translate(const ir::Graph& graph, const Options& options = {});

}  // namespace tarry::hlo
