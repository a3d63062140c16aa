#include "aten/record/arguments.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include <bit>
#include <cstring>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/storage.h"
#include "aten/device/transfer.h"
#include "aten/record/lowering.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

using c10::IValue;

constexpr int64_t kExactInDouble = int64_t{1} << 53;
// The places of `running_mean`, `running_var` and `training` in native_batch_norm.
constexpr size_t kRunningMean = 3;
constexpr size_t kRunningVar = 4;
constexpr size_t kTraining = 5;

bool starts_with_floats(std::span<const IValue> values) {
  for (const IValue& value : values) {
    if (value.isTensor() && on_device(value.toTensor()))
      return value.toTensor().is_floating_point();
  }
  return false;
}

at::Scalar to_scalar(runtime::RuntimeScalar scalar, at::ScalarType dtype) {
  if (c10::isFloatingType(dtype)) return std::bit_cast<double>(scalar);
  return dtype == at::kBool ? at::Scalar(scalar != 0) : at::Scalar(scalar);
}

at::Tensor to_tensor(const Item& item, const runtime::RuntimeScalar* runtime_scalars) {
  at::Tensor tensor;
  if (to_ir(item.dtype)) {
    tensor = at::detail::scalar_tensor_static(to_scalar(*runtime_scalars, item.dtype), item.dtype,
                                              at::kCPU);
  } else {
    tensor = at::detail::empty_cpu({}, item.dtype);
    std::memcpy(tensor.mutable_data_ptr(), runtime_scalars, tensor.itemsize());
  }
  tensor.unsafeGetTensorImpl()->set_wrapped_number(item.wrapped);
  return tensor;
}

}  // namespace

Arguments::Arguments(const Op& op, std::span<IValue> values) : op(op), values(values) {
  key.reserve(64);
  key.push_back(static_cast<int64_t>(op.id));
  key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  if (op.takes_draws) draw_scalar = 0;
  // `x * 2` and `x * 2.5` are then one signature.
  integers_are_floats_ = op.rule != nullptr && op.rule->elementwise && starts_with_floats(values);
  for (size_t i = 0; i < values.size(); ++i) {
    const bool is_statistic = op.updates_statistics && (i == kRunningMean || i == kRunningVar);
    first_item.push_back(static_cast<int>(items.size()));
    add_argument(op.parameters[i], values[i],
                 is_statistic ? values[kTraining].toBool() : op.parameters[i].written);
  }
  const trace::DryRun* dry_run = trace::DryRun::current();
  has_fixed_scalars = dry_run != nullptr && dry_run->fixes_numbers && draw_scalar < 0;
  if (has_fixed_scalars) key.insert(key.end(), scalars.begin(), scalars.end());
}

void Arguments::add_item(Item item) {
  items.push_back(item);
  key.push_back(item.kind | static_cast<int>(item.dtype) << 8 | int{item.wrapped} << 16 |
                int64_t{item.index} << 32);
}

void Arguments::add_argument(const Parameter& parameter, IValue& value, bool is_written) {
  if (value.isTensor() && value.toTensor().defined())
    return add_tensor(parameter, value, is_written);
  if (value.isTensorList() || value.isOptionalTensorList())
    return add_list(parameter, value, is_written);
  if (parameter.kind == Parameter::Generator) {
    const Draws draws = reserve(value.toOptional<at::Generator>(), 1);
    draw_scalar = static_cast<int>(scalars.size());
    add_item({Item::Generator, static_cast<int>(scalars.size())});
    scalars.append({draws.key, draws.counter});
  } else if (parameter.kind == Parameter::Number &&
             (value.isDouble() || value.isInt() || value.isBool()) &&
             !(parameter.is_alpha && value.isInt() && value.toInt() == 1 &&
               op.rule->drops_unit_alpha(values))) {
    add_scalar(Item::Number, value.toScalar(), value.toScalar().type(), false);
  } else {
    add_item({Item::Fixed});
    add_fixed(value);
  }
}

void Arguments::add_scalar(Item::Kind kind, const at::Scalar& value, at::ScalarType dtype,
                           bool wrapped) {
  if (integers_are_floats_ && dtype == at::kLong && (wrapped || kind == Item::Number) &&
      value.toLong() > -kExactInDouble && value.toLong() < kExactInDouble) {
    dtype = at::kDouble;
  }
  add_item({kind, static_cast<int>(scalars.size()), dtype, wrapped});
  scalars.push_back(c10::isFloatingType(dtype) ? std::bit_cast<int64_t>(value.toDouble())
                                               : value.toLong());
}

void Arguments::add_tensor(const Parameter& parameter, IValue& value, bool is_written) {
  if (!on_device(value.toTensor())) {
    const at::Tensor& host = value.toTensor();
    TORCH_CHECK(host.is_cpu() && !is_written && (host.dim() == 0 || parameter.is_index),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                current_device(), " and ", host.device(), ", in ", op.name);
    if (host.dim() > 0 || parameter.is_index) {
      value = upload(host);
    } else {
      const bool wrapped = host.unsafeGetTensorImpl()->is_wrapped_number();
      if (to_ir(host.scalar_type())) {
        return add_scalar(Item::HostScalar, at::native::_local_scalar_dense_cpu(host),
                          host.scalar_type(), wrapped);
      }
      add_item({Item::HostScalar, static_cast<int>(scalars.size()), host.scalar_type(), wrapped});
      scalars.append(2, 0);
      std::memcpy(scalars.end() - 2, host.const_data_ptr(), host.itemsize());
      return;
    }
  }
  const at::Tensor& tensor = value.toTensor();
  TORCH_CHECK(tensor.get_device() == index_of(),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              current_device(), " and ", tensor.device(), ", in ", op.name);
  const int flags = int{tensor.is_conj()} | int{tensor.is_neg()} << 1;
  add_item({Item::Tensor, static_cast<int>(operands.size()), tensor.scalar_type()});
  key.push_back(tensor.dim() << 2 | flags);
  key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
  key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  operands.push_back(&tensor);
  written.push_back(is_written);
  const bool is_mask = tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
  if (parameter.is_index && is_mask && op.name == "aten::index") recordable = false;
}

void Arguments::add_list(const Parameter& parameter, IValue& value, bool is_written) {
  // The caller may still hold this list, and uploading changes its elements.
  if (parameter.is_index) value = value.toList().copy();
  const c10::ArrayRef<IValue> elements = value.toListRef();
  add_item({value.isTensorList() ? Item::TensorList : Item::OptionalList,
            static_cast<int>(elements.size())});
  for (const IValue& element : elements) {
    if (element.isTensor() && element.toTensor().defined()) {
      add_tensor(parameter, const_cast<IValue&>(element), is_written);
    } else {
      add_item({Item::Absent});
    }
  }
}

void Arguments::add_fixed(const IValue& value) {
  const auto add = [&](int tag, int64_t scalar) { key.insert(key.end(), {tag, scalar}); };
  if (value.isInt()) return add(1, value.toInt());
  if (value.isBool()) return add(2, int64_t{value.toBool()});
  if (value.isDouble()) return add(3, std::bit_cast<int64_t>(value.toDouble()));
  if (value.isComplexDouble()) {
    add(4, std::bit_cast<int64_t>(value.toComplexDouble().real()));
    return add(4, std::bit_cast<int64_t>(value.toComplexDouble().imag()));
  }
  if (value.isString()) {
    add(5, std::ssize(value.toStringRef()));
    key.insert(key.end(), value.toStringRef().begin(), value.toStringRef().end());
  } else if (value.isList()) {
    add(6, static_cast<int64_t>(value.toListRef().size()));
    for (const IValue& element : value.toListRef()) add_fixed(element);
  } else {
    add(0, 0);
    recordable &= value.isNone() || value.isTensor() || value.isDevice();
  }
}

ArgumentTemplate::ArgumentTemplate(const Arguments& arguments)
    : items_(arguments.items.begin(), arguments.items.end()) {
  for (size_t i = 0; i < arguments.values.size(); ++i) {
    if (items_[arguments.first_item[i]].kind != Item::Fixed) continue;
    const IValue& value = arguments.values[i];
    fixed_.push_back(value.isDevice() ? IValue(c10::Device(c10::kCPU)) : value);
  }
}

std::vector<std::string> ArgumentTemplate::describe(const Op& op,
                                                    const runtime::RuntimeScalar* scalars) const {
  std::vector<std::string> settings;
  auto fixed = fixed_.begin();
  auto item = items_.begin();
  for (const c10::Argument& argument : op.handle.schema().arguments()) {
    if (item->kind == Item::Fixed) {
      const IValue& value = *fixed++;
      if (!value.isTensor()) settings.push_back(c10::str(argument.name(), '=', value));
    } else if (item->kind == Item::Number || item->kind == Item::HostScalar) {
      const bool shown = scalars != nullptr && to_ir(item->dtype);
      settings.push_back(
          shown ? c10::str(argument.name(), '=', to_scalar(scalars[item->index], item->dtype))
                : c10::str(argument.name(), "=<", item->dtype,
                           item->wrapped || item->kind == Item::Number ? ">" : " tensor>"));
    }
    item +=
        1 + (item->kind == Item::TensorList || item->kind == Item::OptionalList ? item->index : 0);
  }
  return settings;
}

torch::jit::Stack ArgumentTemplate::fill(const std::vector<at::Tensor>& operands,
                                         const runtime::RuntimeScalar* scalars) const {
  const auto tensor_of = [&](const Item& item) {
    if (item.kind == Item::Absent) return at::Tensor();
    return item.kind == Item::Tensor ? operands[item.index] : to_tensor(item, scalars + item.index);
  };
  torch::jit::Stack stack;
  stack.reserve(items_.size());
  auto fixed = fixed_.begin();
  for (auto next = items_.begin(); next != items_.end();) {
    const Item& item = *next++;
    if (item.kind == Item::Fixed) {
      stack.push_back(*fixed++);
    } else if (item.kind == Item::Number) {
      stack.emplace_back(to_scalar(scalars[item.index], item.dtype));
    } else if (item.kind == Item::Generator) {
      stack.emplace_back(host_generator({scalars[item.index], scalars[item.index + 1]}));
    } else if (item.kind == Item::TensorList) {
      c10::List<at::Tensor> list;
      for (int i = 0; i < item.index; ++i) list.push_back(tensor_of(*next++));
      stack.emplace_back(std::move(list));
    } else if (item.kind == Item::OptionalList) {
      c10::List<std::optional<at::Tensor>> list;
      for (int i = 0; i < item.index; ++i, ++next) {
        list.push_back(next->kind == Item::Absent ? std::nullopt : std::optional(tensor_of(*next)));
      }
      stack.emplace_back(std::move(list));
    } else {
      stack.emplace_back(tensor_of(item));
    }
  }
  return stack;
}

}  // namespace tarry::aten
