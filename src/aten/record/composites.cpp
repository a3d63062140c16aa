// Where PyTorch chooses an implementation by device, these make it choose what the CPU would run.
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gru_cell_native.h>
#include <ATen/ops/lstm_cell_native.h>
#include <torch/library.h>

#include "aten/device/device.h"
#include "aten/record/memory_readers.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

using at::Tensor;
using Bias = const std::optional<Tensor>&;

Tensor biased(const Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::vector<Tensor> split_gates(const Tensor& gates, int64_t count) {
  TORCH_CHECK(gates.dim() == 2 && gates.sym_size(1) % count == 0, "Expected a matrix of ", count,
              " gates side by side, but got sizes ", gates.sym_sizes());
  return gates.chunk(count, 1);
}

// The last result of a cell is a workspace for a fused backward pass, which autograd replaces.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, Bias input_bias,
                                             Bias hidden_bias) {
  const auto gates =
      split_gates(biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias), 4);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hidden, Bias input_bias, Bias hidden_bias) {
  const auto x = split_gates(biased(input_gates, input_bias), 3);
  const auto h = split_gates(biased(hidden_gates, hidden_bias), 3);
  const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {(hidden - candidate) * (x[1] + h[1]).sigmoid() + candidate, hidden.new_empty({0})};
}

bool is_traced() { return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer); }

// On this device ATen's cells call fused ops that the CPU lacks, which torch.jit.trace would
// record.
std::tuple<Tensor, Tensor> portable_lstm_cell(const Tensor& x, at::TensorList state,
                                              const Tensor& w_ih, const Tensor& w_hh, Bias b_ih,
                                              Bias b_hh) {
  if (!is_traced() || state.size() != 2)
    return at::native::lstm_cell(x, state, w_ih, w_hh, b_ih, b_hh);
  const auto [hidden, cell, workspace] =
      lstm_cell(x.matmul(w_ih.t()), state[0].matmul(w_hh.t()), state[1], b_ih, b_hh);
  return {hidden, cell};
}

Tensor portable_gru_cell(const Tensor& x, const Tensor& hidden, const Tensor& w_ih,
                         const Tensor& w_hh, Bias b_ih, Bias b_hh) {
  if (!is_traced()) return at::native::gru_cell(x, hidden, w_ih, w_hh, b_ih, b_hh);
  return std::get<0>(gru_cell(x.matmul(w_ih.t()), hidden.matmul(w_hh.t()), hidden, b_ih, b_hh));
}

// PyTorch lets only the CPU's fused attention have a mask whose last stride is not 1. The choice
// looks at no values, so it is shown a contiguous mask.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool grouped_heads) {
  std::optional<Tensor> shown = mask;
  if (mask && mask->defined() && mask->dim() > 0 && mask->sym_stride(-1) != 1 &&
      !mask->requires_grad() && !mask->is_nested()) {
    shown = at::empty_like(*mask, at::MemoryFormat::Contiguous);
  }
  return at::native::_fused_sdp_choice_cpp(query, key, value, shown, dropout, is_causal, scale,
                                           grouped_heads);
}

// torch.jit.trace does not record this op, but the `_convolution` that its composite calls.
void convolution(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!is_traced()) return record(op, stack);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

// A traced program calls this one. Its last four arguments are settings of cuDNN's.
void traced_convolution(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
  torch::jit::drop(*stack, 4);
  record(op, stack);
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

// A mask stands for the positions of its true elements. Only finding those cannot wait.
void pick(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor& self = torch::jit::peek(*stack, 0, 2).toTensor();
  const auto is_mask = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor().defined() && x.toTensor().scalar_type() == at::kBool;
  };
  if (std::ranges::none_of(stack->back().toListRef(), is_mask)) return record(op, stack);
  c10::List<std::optional<Tensor>> indices;
  for (const c10::IValue& index : stack->back().toListRef()) {
    if (!is_mask(index)) {
      indices.push_back(index.toOptional<Tensor>());
      continue;
    }
    const Tensor& mask = index.toTensor();
    const auto first = static_cast<int64_t>(indices.size());
    if (mask.dim() == 0 || first + mask.dim() > self.dim() ||
        mask.sizes() != self.sizes().slice(first, mask.dim()))
      return record(op, stack);
    for (const Tensor& positions : mask.nonzero().unbind(1)) indices.push_back(positions);
  }
  stack->back() = indices;
  record(op, stack);
}

}  // namespace

void register_composites() {
  register_memory_readers();
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  static auto* const libraries = new std::vector<torch::Library>;
  for (c10::DispatchKey key : {kKey, kAutogradKey}) {
    torch::Library& library =
        libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library.impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
    library.impl("lstm_cell", TORCH_FN(portable_lstm_cell));
    library.impl("gru_cell", TORCH_FN(portable_gru_cell));
    if (key != kKey) continue;
    library.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
    library.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&convolution>());
    library.impl("_convolution", torch::CppFunction::makeFromBoxedFunction<&traced_convolution>());
    library.impl("index.Tensor", torch::CppFunction::makeFromBoxedFunction<&pick>());
    library.impl("histc", torch::CppFunction::makeFromBoxedFunction<&histogram>());
  }
}

}  // namespace tarry::aten
