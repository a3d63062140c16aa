// nn.LSTM, nn.GRU and nn.RNN. PyTorch's composites record some thirty ops for each step, which
// takes longer than running them. These record one for many steps, with a derivative of their own.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "aten/fused/packed_sequences.h"
#include "aten/fused/recurrent_cells.h"

namespace tarry::aten::recurrent {

// The arguments of aten::lstm and its kin.
struct Network {
  Cell cell;
  at::Tensor input;
  std::vector<at::Tensor> first;  // the hidden state, and then an LSTM's memory
  std::vector<at::Tensor> weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train;
  bool bidirectional;
  bool batch_first;
  bool is_traced = false;  // its tensors are a compiler's stand-ins, and may be the CPU's
  std::optional<Packing> packing;
};

// The outputs and the last states. Gives nothing for what is left to PyTorch's composite, which
// also raises the errors.
std::vector<at::Tensor> try_run(const Network& network);

}  // namespace tarry::aten::recurrent

namespace tarry::aten {

void register_recurrent();

}  // namespace tarry::aten
