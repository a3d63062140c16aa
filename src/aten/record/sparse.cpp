// A sparse tensor on the device is PyTorch's own pair of indices and values, which are tensors of
// the device. Most ops on one run at once, on the host.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/record/immediate.h"
#include "aten/record/recorder.h"
#include "aten/record/recovery.h"

namespace tarry::aten {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// The CPU's kernels of these touch the indices and values only through other ops.
constexpr std::array kStructuralOps{"_coalesced_",
                                    "_dimI",
                                    "_dimV",
                                    "_indices",
                                    "_nnz",
                                    "_sparse_coo_tensor_with_dims",
                                    "_sparse_coo_tensor_with_dims_and_tensors",
                                    "_values",
                                    "ccol_indices",
                                    "clone",
                                    "col_indices",
                                    "copy_",
                                    "copy_sparse_to_sparse_",
                                    "crow_indices",
                                    "dense_dim",
                                    "empty",
                                    "empty_like",
                                    "indices",
                                    "is_coalesced",
                                    "is_pinned",
                                    "resize_",
                                    "resize_as_sparse_",
                                    "row_indices",
                                    "sparse_dim",
                                    "sparse_resize_",
                                    "sparse_resize_and_clear_",
                                    "values",
                                    "zero_",
                                    "zeros"};

template <DispatchKey kCpuKey>
void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(kCpuKey, *stack);
}

void run_on_one_device(const c10::OperatorHandle& op, Stack* stack) {
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  std::optional<c10::Device> device;
  for (const c10::IValue& argument : arguments) {
    for (const c10::IValue& each :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!each.isTensor() || !each.toTensor().defined()) continue;
      const at::Tensor& x = each.toTensor();
      if (x.is_cpu() && x.dim() == 0) continue;
      TORCH_CHECK(device.value_or(x.device()) == x.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device.value(), " and ", x.device(), ", in ", op.schema().name());
      device = x.device();
    }
  }
  const OnDevice guard(index_of(device));
  run_immediately(op, *stack);
}

// Whether `sparse` names some elements of `dense`, and both are ordinary floats.
bool picks_from(const at::Tensor& sparse, const at::Tensor& dense) {
  return sparse.is_sparse() && on_device(dense) && sparse.device() == dense.device() &&
         sparse.sizes() == dense.sizes() && sparse.scalar_type() == dense.scalar_type() &&
         (dense.scalar_type() == at::kFloat || dense.scalar_type() == at::kDouble) &&
         sparse.sparse_dim() > 0 && sparse._values().numel() > 0;
}

c10::List<std::optional<at::Tensor>> index_list(const at::Tensor& sparse) {
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& each : sparse._indices().unbind()) indices.push_back(each);
  return indices;
}

// This op and the next are an optimizer's step for sparse gradients, which thus stays on the tape.
void add_to_dense(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor& self = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor& other = torch::jit::peek(*stack, 1, 3).toTensor();
  const at::Scalar alpha = stack->back().toScalar();
  forget_a_lost_gradient(self);
  if (!picks_from(other, self) || alpha.isComplex() || alpha.isBoolean())
    return run_on_one_device(op, stack);
  self.index_put_(index_list(other), other._values().mul(alpha), true);
  torch::jit::drop(*stack, 2);
}

void mask_dense(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor& self = torch::jit::peek(*stack, 0, 2).toTensor();
  const at::Tensor& mask = stack->back().toTensor();
  if (!picks_from(mask, self) || !mask.is_coalesced()) return run_on_one_device(op, stack);
  const at::Tensor masked = at::_sparse_coo_tensor_unsafe(mask._indices().clone(),
                                                          self.index(index_list(mask)).contiguous(),
                                                          mask.sizes(), mask.options(), true);
  torch::jit::drop(*stack, 2);
  stack->emplace_back(masked);
}

// The CPU's kernel saves which terms won, for its backward pass, only if it sees that one may come.
void multiply_and_reduce(const c10::OperatorHandle& op, Stack* stack) {
  const std::span operands = std::span(*stack).last(3).first(2);
  const c10::Device device = operands[0].toTensor().device();
  if (device != operands[1].toTensor().device()) return run_on_one_device(op, stack);
  for (c10::IValue& x : operands)
    x = x.toTensor().cpu().set_requires_grad(x.toTensor().requires_grad());
  op.callBoxedForDispatchKey(DispatchKey::SparseCsrCPU, *stack);
  for (c10::IValue& result : std::span(*stack).last(2)) result = result.toTensor().to(device);
}

// For a sparse gradient, the CPU's kernel only calls other ops.
void bags_backward(const c10::OperatorHandle& op, Stack* stack) {
  constexpr size_t kSparse = 9;
  const bool is_sparse = torch::jit::peek(*stack, kSparse, op.schema().arguments().size()).toBool();
  is_sparse ? op.callBoxedForDispatchKey(DispatchKey::CPU, *stack) : record(op, stack);
}

template <DispatchKey kCpuKey>
void register_layout(DispatchKey key) {
  using c10::KernelFunction;
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(kCpuKey)) {
    const auto is = [&](std::string_view op) { return name.name == "aten::" + std::string(op); };
    if (!name.name.starts_with("aten::")) continue;
    KernelFunction kernel = KernelFunction::makeFromBoxedFunction<&run_on_one_device>();
    if (std::ranges::any_of(kStructuralOps, is))
      kernel = KernelFunction::makeFromBoxedFunction<&call_cpu_kernel<kCpuKey>>();
    if (is("add_")) kernel = KernelFunction::makeFromBoxedFunction<&add_to_dense>();
    if (is("sparse_mask")) kernel = KernelFunction::makeFromBoxedFunction<&mask_dense>();
    if (is("_sparse_mm_reduce_impl"))
      kernel = KernelFunction::makeFromBoxedFunction<&multiply_and_reduce>();
    registrations->push_back(
        dispatcher.registerImpl(name, key, kernel, std::nullopt, nullptr, "Tarry"));
  }
}

}  // namespace

void register_sparse() {
  register_layout<DispatchKey::SparseCPU>(DispatchKey::SparsePrivateUse1);
  register_layout<DispatchKey::SparseCsrCPU>(DispatchKey::SparseCsrPrivateUse1);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("_embedding_bag_backward",
                torch::CppFunction::makeFromBoxedFunction<&bags_backward>());
}

}  // namespace tarry::aten
