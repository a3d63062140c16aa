// Checks a call's arguments against what a model was exported with.
#pragma once

#include "compiled/custom_call.h"
#include "compiled/manifest.h"

namespace tarry::compiled {

// As NumPy and PyTorch name it, like `float32`.
const char* numpy_name(ir::DType dtype);

// The least and the greatest size that it takes. The greatest is INT64_MAX if none is declared.
std::pair<int64_t, int64_t> range_of(const Dimension& x, const Manifest& manifest);

void check_output_count(const Manifest& manifest, size_t count);

// Checks the number, dtypes and fixed dimensions of the arguments. Returns their other dimensions,
// and the values of those that are dynamic integers.
std::vector<int64_t> dynamic_dimensions(const Manifest& manifest,
                                        std::span<const TensorView> arguments);

// The symbols' values, for those `dimensions`. Checks their ranges, and the model's conditions.
std::vector<int64_t> solve_for_sizes(const Manifest& manifest, const Formulas& formulas,
                                     std::span<const int64_t> dimensions);

// Checks that the memory of a run's tensors is there, aligned, and apart where it is written.
void check_memory(const Manifest& manifest, std::span<const TensorView> arguments,
                  std::span<const TensorView> outputs);

}  // namespace tarry::compiled
