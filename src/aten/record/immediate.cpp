#include "aten/record/immediate.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/host.h"
#include "aten/device/transfer.h"
#include "aten/record/op.h"
#include "runtime/metrics.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

using c10::IValue;

template <class Convert>
IValue map_tensors(IValue value, const Convert& convert) {
  if (value.isTensor())
    return value.toTensor().defined() ? convert(std::move(value).toTensor()) : std::move(value);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), convert));
  return list;
}

// Some kernels write more than their schemas admit.
bool may_write(const c10::FunctionSchema& schema, size_t argument) {
  return schema.is_mutable({c10::SchemaArgType::input, argument}) ||
         schema.arguments()[argument].name().starts_with("running_") ||
         schema.name() == "aten::_saturate_weight_to_fp16";
}

bool is_sparse(const at::Tensor& x) {
  return x.is_sparse() || at::sparse_csr::is_sparse_compressed(x);
}

// A sparse tensor's indices and then its values, each put through `convert`.
template <class Convert>
std::vector<at::Tensor> parts_of(const at::Tensor& x, const Convert& convert) {
  if (x.is_sparse()) return {convert(x._indices()), convert(x._values())};
  const auto [compressed, plain] = at::sparse_csr::getCompressedPlainIndices(x);
  return {convert(compressed), convert(plain), convert(x.values())};
}

at::Tensor sparse_like(const at::Tensor& x, const std::vector<at::Tensor>& parts) {
  const at::TensorOptions options = parts.back().options().layout(x.layout());
  if (x.is_sparse())
    return at::_sparse_coo_tensor_unsafe(parts[0], parts[1], x.sizes(), options, x.is_coalesced());
  return at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], parts[2], x.sizes(), options);
}

void set_parts(const at::Tensor& x, const at::Tensor& like, const std::vector<at::Tensor>& parts) {
  if (!x.is_sparse()) {
    return at::sparse_csr::get_sparse_csr_impl(x)->set_member_tensors(parts[0], parts[1], parts[2],
                                                                      like.sizes());
  }
  at::SparseTensorImpl& impl = *at::sparse::get_sparse_impl(x);
  impl.raw_resize_(like.sparse_dim(), like.dense_dim(), like.sizes());
  impl.set_indices_and_values_unsafe(parts[0], parts[1]);
  impl.set_coalesced(like.is_coalesced());
}

// The device's tensors and storages in one call, each with its twin on the host.
class Mirror {
 public:
  explicit Mirror(std::string_view op) : op_(op) {}

  at::Tensor to_host(const at::Tensor& tensor, bool written) {
    if (is_sparse(tensor) && tensor.device().type() == kDeviceType)
      return sparse_to_host(tensor, written);
    if (!on_device(tensor)) return tensor;
    auto storage = std::ranges::find_if(
        storages_, [&](const auto& s) { return s.device.is_alias_of(tensor.storage()); });
    trace::LazyStorage& lazy = lazy_storage(tensor);
    if (storage == storages_.end()) {
      const c10::Storage host = share(tracer().read(lazy, op_, written));
      storage = storages_.insert(storage, {tensor.storage(), host, host.data()});
    }
    at::Tensor host = tensor_on(storage->host, Meta::of(tensor), tensor.storage_offset());
    if (written) written_.push_back({tensor, host, storage->data});
    return host;
  }

  // Writes have landed in the buffers already, unless the kernel resized its output.
  void write_back() const {
    for (const auto& [device, host, data] : written_) {
      if (is_sparse(device)) {
        set_parts(device, host, parts_on_device(host));
        continue;
      }
      const bool moved = host.storage().data() != data;
      if (!moved && Meta::of(host) == Meta::of(device)) continue;
      restride(device, host.sizes(), host.strides());
      if (moved) device.copy_(host);
    }
  }

  at::Tensor to_device(at::Tensor host) const {
    for (const Written& each : written_) {
      if (each.host.is_same(host)) return each.device;
    }
    if (is_sparse(host)) return sparse_like(host, parts_on_device(host));
    for (const Storages& storage : storages_) {
      if (host.has_storage() && storage.host.is_alias_of(host.storage()) &&
          storage.host.data() == storage.data)
        return tensor_on(storage.device, Meta::of(host), host.storage_offset());
    }
    return on_device(host) ? host : upload(std::move(host));
  }

 private:
  struct Storages {
    c10::Storage device;
    c10::Storage host;
    const void* data;  // where the host's was at first
  };
  struct Written {
    at::Tensor device;
    at::Tensor host;
    const void* data;
  };

  // Kernels tell by its identity that an argument is also their output.
  at::Tensor sparse_to_host(const at::Tensor& tensor, bool written) {
    for (const Written& each : written_) {
      if (each.device.is_same(tensor)) return each.host;
    }
    at::Tensor host = sparse_like(
        tensor, parts_of(tensor, [&](const at::Tensor& x) { return to_host(x, written); }));
    if (written) written_.push_back({tensor, host, nullptr});
    return host;
  }

  std::vector<at::Tensor> parts_on_device(const at::Tensor& sparse) const {
    return parts_of(sparse, [&](const at::Tensor& x) { return to_device(x); });
  }

  std::string_view op_;
  std::vector<Storages> storages_;
  std::vector<Written> written_;
};

}  // namespace

void run_immediately(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (trace::DryRun::current() != nullptr)
    throw trace::CaptureRefused(schema.name() + " cannot wait");
  const size_t count = schema.arguments().size();
  torch::jit::Stack call(stack.end() - static_cast<ptrdiff_t>(count), stack.end());
  Mirror mirror(schema.name());
  // Written storages go first, since they must be nobody else's.
  for (bool written : {true, false}) {
    for (size_t i = 0; i < count; ++i) {
      if (may_write(schema, i) != written) continue;
      call[i] = map_tensors(std::move(call[i]),
                            [&](const at::Tensor& t) { return mirror.to_host(t, written); });
    }
  }
  for (size_t i = 0; i < count; ++i) {
    if (call[i].isDevice() && call[i].toDevice().type() == kDeviceType)
      call[i] = c10::Device(c10::kCPU);
    if (schema.arguments()[i].type()->isSubtypeOf(
            *c10::OptionalType::create(c10::GeneratorType::get()))) {
      call[i] = host_generator(reserve(call[i].toOptional<at::Generator>(), 1));
    }
  }
  {
    const HostScope scope;
    if (schema.name().starts_with("aten::")) {
      Op::of(op).call_on_host(call);
    } else {
      op.callBoxed(call);
    }
  }
  ++runtime::counter(schema.name());
  tracer().note_unlowered(schema.name());
  mirror.write_back();
  torch::jit::drop(stack, count);
  for (IValue& result : call) {
    stack.push_back(map_tensors(std::move(result),
                                [&](at::Tensor t) { return mirror.to_device(std::move(t)); }));
  }
}

}  // namespace tarry::aten
