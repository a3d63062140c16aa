#include "aten/replay/call_key.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>

#include <bit>

#include "aten/device/device.h"

namespace tarry::aten {
namespace {

// What starts each argument's part of a key.
enum Kind : uint8_t { kTensor, kInteger, kFloat, kObject };

// Enough for a tensor of three dimensions.
constexpr size_t kUsualKeyWords = 12;

}  // namespace

CallKey::CallKey(size_t arguments) {
  tensors.reserve(arguments);
  words_.reserve(kUsualKeyWords * arguments + 1);
  words_.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
}

void CallKey::add_tensor(const at::Tensor& tensor, bool is_frozen) {
  frozen.push_back(is_frozen);
  words_.push_back(kTensor);
  tensors.push_back(tensor);
}

// Dynamo passes each symbolic size as an integer.
void CallKey::add_integer(int64_t value) {
  words_.insert(words_.end(), {kInteger, value});
  const bool is_tiny = value > 1 && value <= ir::kTinyExtent;
  sizes = std::max(sizes, is_tiny ? ir::Sizes::VaryingAndTiny : ir::Sizes::Varying);
}

void CallKey::add_float(double value) {
  words_.insert(words_.end(), {kFloat, std::bit_cast<int64_t>(value)});
}

void CallKey::add_object(Object object) {
  words_.insert(words_.end(), {kObject, reinterpret_cast<intptr_t>(object.get())});
  objects.push_back(std::move(object));
}

void CallKey::add_modes() {
  using at::impl::PythonTorchFunctionTLS;
  const auto add = [&](auto... values) { (words_.push_back(static_cast<int64_t>(values)), ...); };
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const at::Context& context = at::globalContext();
  add(keys.included_.raw_repr(), keys.excluded_.raw_repr(), index_of());
  add(autograd.get_grad_mode(), autograd.get_inference_mode(), autograd.get_fw_grad_mode());
  add(PythonTorchFunctionTLS::get_disabled_state(), PythonTorchFunctionTLS::stack_len());
  add(at::autocast::is_autocast_cache_enabled());
  for (const c10::DeviceType type : {c10::kCPU, c10::kCUDA, kDeviceType})
    add(at::autocast::get_autocast_dtype(type));
  add(context.deterministicAlgorithms(), context.deterministicFillUninitializedMemory(),
      context.userEnabledMkldnn(), context.allowFP16BF16ReductionMathSDP());
  add(context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(),
      context.userEnabledMathSDP(), context.userEnabledCuDNNSDP(),
      context.userEnabledOverrideableSDP());
}

CallKey::Words CallKey::finish(const Storages& storages) {
  for (size_t i = 0; i < tensors.size(); ++i) storages.add_to(words_, i);
  return std::move(words_);
}

}  // namespace tarry::aten
