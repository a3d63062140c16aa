// Packed copies of CPU tensors that the user has promised not to change.
#pragma once

#include <memory>

#include "aten/record/storages.h"
#include "runtime/packed_weights.h"

namespace tarry::aten {

// Those of storage `s` of a call, or null unless all its tensors are frozen. Every compiled graph
// gets the same ones, until PyTorch counts a write to one of the tensors.
std::shared_ptr<runtime::PackedWeights> frozen_weights(const Storages& arguments, size_t s);

}  // namespace tarry::aten
