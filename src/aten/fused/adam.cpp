#include "aten/fused/adam.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

bool is_plain(const at::Tensor& x) {
  return x.layout() == at::kStrided && !x.key_set().has(c10::DispatchKey::Python) && !x.is_neg() &&
         x.has_storage() && !x.is_inference() && !x._is_zerotensor();
}

// The CPU's fused kernel walks all of a parameter's arrays as one, and rounds 16-bit floats less
// often.
bool is_like(const at::Tensor& x, const at::Tensor& parameter, const at::Tensor& first) {
  return on_device(x) && is_plain(x) && x.device() == first.device() &&
         x.scalar_type() == first.scalar_type() && x.is_non_overlapping_and_dense() &&
         x.numel() > 0 && x.sizes() == parameter.sizes() &&
         (x.strides() == parameter.strides() || (x.is_contiguous() && parameter.is_contiguous()));
}

bool suits(const Adam& adam) {
  const std::vector<at::Tensor>& parameters = adam.lists[0];
  if (parameters.empty() || adam.steps.size() != parameters.size()) return false;
  if (parameters[0].scalar_type() != at::kFloat && parameters[0].scalar_type() != at::kDouble)
    return false;
  std::vector<const void*> storages;
  for (const auto& list : std::span(adam.lists).first(adam.amsgrad ? 5 : 4)) {
    if (list.size() != parameters.size()) return false;
    for (size_t i = 0; i < list.size(); ++i) {
      if (!is_like(list[i], parameters[i], parameters[0])) return false;
      storages.push_back(list[i].storage().unsafeGetStorageImpl());
    }
  }
  // An op that writes one storage twice cannot wait.
  std::ranges::sort(storages);
  return std::ranges::adjacent_find(storages) == storages.end() &&
         std::ranges::all_of(adam.steps, [](const at::Tensor& step) {
           return step.is_cpu() && is_plain(step) && step.scalar_type() == at::kFloat &&
                  step.dim() == 0;
         });
}

}  // namespace

bool try_fused_step(const Adam& adam) {
  if (!suits(adam)) return false;
  const auto& [parameters, gradients, exp_avg, exp_avg_sq, max_exp_avg_sq] = adam.lists;
  const at::AutoDispatchBelowADInplaceOrView below;
  const SiteScope one_line;
  std::vector<at::Tensor> steps;
  float last = 0;
  for (const at::Tensor& counter : adam.steps) {
    const float step = *counter.mutable_data_ptr<float>() += 1;
    steps.push_back(!steps.empty() && step == last
                        ? steps.back()
                        : at::scalar_tensor(step, parameters[0].options().dtype(at::kFloat)));
    last = step;
  }
  const auto record = [&](auto op) {
    op(parameters, gradients, exp_avg, exp_avg_sq, max_exp_avg_sq, steps, adam.rate, adam.beta1,
       adam.beta2, adam.decay, adam.epsilon, adam.amsgrad, adam.maximize, std::nullopt,
       std::nullopt);
  };
  record(adam.decoupled ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call);
  for (const auto* list : {&parameters, &exp_avg, &exp_avg_sq, &max_exp_avg_sq, &adam.steps}) {
    for (const at::Tensor& x : *list) x.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace tarry::aten
