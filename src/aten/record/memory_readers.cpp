#include "aten/record/memory_readers.h"

#include <algorithm>

#include "aten/device/device.h"
#include "aten/record/immediate.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

using c10::DispatchKey;
using c10::KernelFunction;
using torch::jit::Stack;
using Names = std::initializer_list<std::string_view>;

bool has_implicit_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

// Moves some arguments to the host, and then runs the composite that the CPU runs.
class WithHostArguments final : public c10::OperatorKernel {
 public:
  // Without a name, all of them.
  explicit WithHostArguments(std::string_view name) : name_(name) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) const {
    const std::vector<c10::Argument>& parameters = op.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue& value = torch::jit::peek(*stack, i, parameters.size());
      if ((name_.empty() || parameters[i].name() == name_) && value.isTensor() &&
          value.toTensor().defined()) {
        value = value.toTensor().cpu();
      }
    }
    op.callBoxedForDispatchKey(has_implicit_composite(op) ? DispatchKey::CompositeImplicitAutograd
                                                          : DispatchKey::CompositeExplicitAutograd,
                               *stack);
  }

 private:
  std::string_view name_;
};

KernelFunction with_host_arguments(std::string_view name = {}) {
  return KernelFunction::makeFromBoxedFunctor(std::make_unique<WithHostArguments>(name));
}

void at_once(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const auto first = std::ranges::find_if(
      arguments, [](const c10::IValue& x) { return x.isTensor() && on_device(x.toTensor()); });
  const OnDevice guard(first != arguments.end() ? first->toTensor().get_device() : index_of());
  run_immediately(op, *stack);
}

// A name that this release of PyTorch lacks is passed over.
void add(Names names, const KernelFunction& kernel) {
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const std::string_view name : names) {
    const size_t dot = std::min(name.find('.'), name.size());
    const c10::OperatorName full("aten::" + std::string(name.substr(0, dot)),
                                 std::string(name.substr(std::min(dot + 1, name.size()))));
    const auto op = dispatcher.findSchema(full);
    if (!op) continue;
    for (const DispatchKey key : {kKey, kAutogradKey}) {
      // Other ops have derivatives of their own, which must stay.
      if (key == kAutogradKey && !has_implicit_composite(*op)) continue;
      registrations->push_back(
          dispatcher.registerImpl(full, key, kernel, std::nullopt, nullptr, "Tarry"));
    }
  }
}

}  // namespace

void register_memory_readers() {
  // These are like any op with a CPU kernel, and can wait on the tape.
  add({"_batch_norm_no_update", "_nnpack_spatial_convolution", "kaiser_window",
       "kaiser_window.beta", "kaiser_window.periodic", "mkldnn_convolution", "range.out_"},
      KernelFunction::makeFromBoxedFunction<&record>());
  // These return numbers or shapes that depend on values, or take an object disguised as a tensor.
  add({"_rowwise_prune", "_saturate_weight_to_fp16", "_sobol_engine_draw", "_sobol_engine_ff_",
       "_sobol_engine_initialize_state_", "_sobol_engine_scramble_",
       "_wrapped_quantized_linear_prepacked", "choose_qparams_optimized",
       "fbgemm_linear_fp16_weight", "fbgemm_linear_fp16_weight.out",
       "fbgemm_linear_fp16_weight_fp32_activation", "fbgemm_linear_fp16_weight_fp32_activation.out",
       "fbgemm_linear_int8_weight", "fbgemm_linear_int8_weight_fp32_activation",
       "fbgemm_linear_quantize_weight"},
      KernelFunction::makeFromBoxedFunction<&at_once>());
  // These grow their output to hold the terms of a sum, which a program's buffers cannot do.
  add({"binary_cross_entropy.out", "huber_loss.out", "mse_loss.out", "smooth_l1_loss.out",
       "soft_margin_loss.out"},
      KernelFunction::makeFromBoxedFunction<&at_once>());
  // These return an object disguised as a tensor, which has to stay on the host.
  add({"_wrapped_linear_prepack", "fbgemm_pack_gemm_matrix_fp16", "fbgemm_pack_quantized_matrix",
       "fbgemm_pack_quantized_matrix.KN"},
      with_host_arguments());
  // These read numbers from one argument, and work on the others where they are.
  add({"randint_like.Tensor", "randint_like.Tensor_generator"}, with_host_arguments("high"));
  add({"_reshape_from_tensor"}, with_host_arguments("shape"));
  add({"tensor_split.tensor_indices_or_sections"},
      with_host_arguments("tensor_indices_or_sections"));
}

void register_readers_of_batch_sizes() {
  add({"lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"},
      with_host_arguments("batch_sizes"));
}

}  // namespace tarry::aten
