// Where PyTorch chooses an implementation by device, these make it choose what the CPU would run.
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/tensor_split_native.h>
#include <torch/library.h>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

using at::Tensor;
using Bias = const std::optional<Tensor>&;

Tensor biased(const Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of a cell is a workspace for a fused backward pass, which autograd replaces.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, Bias input_bias,
                                             Bias hidden_bias) {
  const auto gates =
      (biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hidden, Bias input_bias, Bias hidden_bias) {
  const auto x = biased(input_gates, input_bias).chunk(3, 1);
  const auto h = biased(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {(hidden - candidate) * (x[1] + h[1]).sigmoid() + candidate, hidden.new_empty({0})};
}

// PyTorch wants these positions on the CPU, where a program written for the CPU has them too.
std::vector<Tensor> split_at(const Tensor& self, const Tensor& positions, int64_t dim) {
  return at::native::tensor_split(self, positions.cpu(), dim);
}

// Libraries give integers to any device but the CPU, whose kernel refuses them.
void histogram(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const at::ScalarType dtype = self.toTensor().scalar_type();
  if (!c10::isIntegralType(dtype, false)) return record(op, stack);
  self = self.toTensor().to(at::kDouble);
  record(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

}  // namespace

void register_composites() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      &at::native::_fused_sdp_choice_cpp);
  static auto* const libraries = new std::vector<torch::Library>;
  for (c10::DispatchKey key : {kKey, kAutogradKey}) {
    torch::Library& library =
        libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library.impl("tensor_split.tensor_indices_or_sections", TORCH_FN(split_at));
    library.impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
    if (key != kKey) continue;
    library.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
    library.impl("histc", torch::CppFunction::makeFromBoxedFunction<&histogram>());
  }
}

}  // namespace tarry::aten
