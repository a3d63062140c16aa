// Words for tensors, ops, and the differences between them.
#pragma once

#include <string>

#include "trace/tape/signature.h"

namespace tarry::trace {

// As XLA writes a shape, like `f32[2,3]{1,0}`: the dimensions in braces go from minor to major.
std::string describe(const TensorType& type);

// What an op computes, as one such shape or a tuple of them.
std::string describe_outputs(const Signature& signature);

// Like `operand 0 has shape [5], not [10]`.
std::string describe_difference(const Signature& known, const Signature& got);
// Empty if they are the same.
std::string describe_difference(const TensorType& known, const TensorType& got);

}  // namespace tarry::trace
