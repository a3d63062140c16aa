// Autocast, with the CPU's policy: the same ops are cast, to the same dtypes.
#include <ATen/autocast_mode.h>

#include "aten/device/device.h"

namespace tarry::aten {
namespace {

using c10::IValue;

enum class Policy : uint8_t { Lower, Float, Widest };

Policy policy_of(std::string_view name) {
  name.remove_prefix(name.find("::") + 2);
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (is_one_of({"cat", "stack", "index_copy"})) return Policy::Widest;
  const bool is_product = name.starts_with("conv") || name.ends_with("mm") ||
                          name.ends_with("attention") ||
                          is_one_of({"_addmm_activation", "_convolution", "linalg_vecdot", "linear",
                                     "matmul", "mkldnn_rnn_layer", "prelu"});
  return is_product ? Policy::Lower : Policy::Float;
}

class Cast final : public c10::OperatorKernel {
 public:
  explicit Cast(Policy policy) : policy_(policy) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard once(kAutocastKey);
    const std::span<IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
    at::ScalarType dtype =
        policy_ == Policy::Float ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
    for (const IValue& x : policy_ == Policy::Widest ? arguments : std::span<IValue>()) {
      if (x.isTensor()) dtype = at::autocast::prioritize(dtype, x.toTensor(), kDeviceType);
      if (x.isTensorList())
        dtype = at::autocast::prioritize(dtype, at::TensorList(x.toTensorVector()), kDeviceType);
    }
    for (IValue& x : arguments) {
      if (x.isTensor()) x = at::autocast::cached_cast(dtype, x.toTensor(), kDeviceType);
      if (x.isTensorList())
        x = at::autocast::cached_cast(dtype, at::TensorList(x.toTensorVector()), kDeviceType);
    }
    op.callBoxed(stack);
  }

 private:
  Policy policy_;
};

}  // namespace

void register_autocast() {
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        !op->hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU))
      continue;
    registrations->push_back(dispatcher.registerImpl(
        name, kAutocastKey,
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Cast>(policy_of(name.name))),
        std::nullopt, nullptr, "Tarry"));
  }
  registrations->push_back(
      dispatcher.registerFallback(kAutocastKey, c10::KernelFunction::makeFallthrough(), "Tarry"));
  at::autocast::set_autocast_dtype(kDeviceType, at::kBFloat16);
}

}  // namespace tarry::aten
