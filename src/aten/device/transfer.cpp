// Copies between the host and the device. They happen at once, and are never part of a graph.
#include "aten/device/transfer.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "runtime/mapped_files.h"
#include "runtime/metrics.h"

namespace tarry::aten {
namespace {

// Looking up fewer pages would cost more than copying them.
constexpr size_t kLeastReleasedBytes = 256 << 10;

// A checkpoint stays mapped until its last tensor goes, and would count as a second copy till then.
// Only a storage that PyTorch did not allocate can be a file's.
void release_if_mapped(const at::Tensor& x) {
  if (x.nbytes() >= kLeastReleasedBytes && x.has_storage() && !x.storage().resizable() &&
      x.is_non_overlapping_and_dense())
    runtime::release_file_pages({static_cast<const std::byte*>(x.const_data_ptr()), x.nbytes()});
}

at::Tensor download(const at::Tensor& tensor, std::string_view op) {
  const runtime::BufferRef value = tracer().value(lazy_storage(tensor), op);
  Meta meta = Meta::of(tensor);
  const bool is_part =
      !value->is_on_host() && tensor.numel() > 0 && tensor.nbytes() < value->size();
  if (runtime::BufferRef part = is_part ? value->download_part(bytes_of(tensor)) : nullptr) {
    meta.strides = ir::row_major_strides(meta.sizes);
    return tensor_on(share(std::move(part)), meta, 0);
  }
  return tensor_on(share(runtime::on_host(value)), meta, tensor.storage_offset());
}

}  // namespace

void copy_to_device(const at::Tensor& to, const at::Tensor& from) {
  static runtime::Metric& time = runtime::metric("TransferToDeviceTime");
  static runtime::Metric& bytes = runtime::metric("OutboundData");
  bytes.add(static_cast<double>(to.nbytes()));
  const runtime::Stopwatch stopwatch;
  const OnDevice guard(to.get_device());
  trace::LazyStorage& storage = lazy_storage(to);
  if (!to.is_non_overlapping_and_dense() || std::cmp_not_equal(to.nbytes(), storage.bytes)) {
    to.copy_(upload(from));
  } else {
    runtime::BufferRef buffer = runtime::allocate(storage.bytes);
    {
      const HostScope scope;
      borrow(buffer->data(), Meta::of(to)).copy_(from);
    }
    tracer().assign(storage, std::move(buffer));
    release_if_mapped(from);
  }
  time.add(stopwatch.nanoseconds());
}

void copy_to_host(const at::Tensor& to, const at::Tensor& from) {
  static runtime::Metric& time = runtime::metric("TransferFromDeviceTime");
  static runtime::Metric& bytes = runtime::metric("InboundData");
  bytes.add(static_cast<double>(from.nbytes()));
  const at::Tensor source =
      download(from, "aten::copy_ to the host (as in .cpu(), .tolist() or print)");
  const runtime::Stopwatch stopwatch;
  const HostScope scope;
  to.copy_(source);
  time.add(stopwatch.nanoseconds());
}

// The two share the buffer, until a program on either device needs it for itself.
void copy_between_devices(const at::Tensor& to, const at::Tensor& from) {
  const OnDevice guard(to.get_device());
  trace::LazyStorage& source = lazy_storage(from);
  const at::Tensor bytes = empty_on_device({at::kByte, {source.bytes}, {1}});
  const bool replaces = Meta::of(to) == Meta::of(from) && to.is_non_overlapping_and_dense() &&
                        std::cmp_equal(to.nbytes(), source.bytes) &&
                        lazy_storage(to).bytes == source.bytes;
  tracer().assign(lazy_storage(replaces ? to : bytes),
                  tracer().value(source, "aten::copy_ to another device"));
  if (!replaces) to.copy_(tensor_on(bytes.storage(), Meta::of(from), from.storage_offset()));
}

at::Scalar item(const at::Tensor& self) {
  static runtime::Counter& reads = runtime::counter("aten::_local_scalar_dense");
  ++reads;
  return at::native::_local_scalar_dense_cpu(
      download(self, "aten::_local_scalar_dense (as in .item() or if)"));
}

at::Tensor upload(at::Tensor host) {
  const Meta meta = dense_meta(host);
  at::Tensor tensor = empty_on_device(meta);
  const HostScope scope;
  tracer().assign(lazy_storage(tensor), to_buffer(std::move(host), meta));
  return tensor;
}

}  // namespace tarry::aten
