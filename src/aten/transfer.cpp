// Copies between the host and the device. They happen at once, and are never part of a graph.
#include "aten/transfer.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <torch/library.h>

#include "aten/device.h"
#include "aten/host.h"
#include "aten/recorder.h"
#include "runtime/metrics.h"
#include "trace/capture.h"

namespace tarry::aten {
namespace {

at::Tensor download(const at::Tensor& tensor, std::string_view op) {
  return tensor_on(share(tracer().read(cell_of(tensor), op)), Meta::of(tensor),
                   tensor.storage_offset());
}

void copy_to_device(const at::Tensor& to, const at::Tensor& from) {
  static runtime::Metric& time = runtime::metric("TransferToDeviceTime");
  static runtime::Metric& bytes = runtime::metric("OutboundData");
  bytes.add(static_cast<double>(to.nbytes()));
  const runtime::Stopwatch stopwatch;
  const OnDevice guard(to.get_device());
  trace::Cell& cell = cell_of(to);
  if (!to.is_non_overlapping_and_dense() || std::cmp_not_equal(to.nbytes(), cell.bytes)) {
    to.copy_(upload(from));
  } else {
    runtime::BufferRef buffer = runtime::allocate(cell.bytes);
    {
      const HostScope scope;
      borrow(buffer->data(), Meta::of(to)).copy_(from);
    }
    tracer().assign(cell, std::move(buffer));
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
  trace::Cell& source = cell_of(from);
  const at::Tensor bytes = empty_on_device({at::kByte, {source.bytes}, {1}});
  const bool replaces = Meta::of(to) == Meta::of(from) && to.is_non_overlapping_and_dense() &&
                        std::cmp_equal(to.nbytes(), source.bytes) &&
                        cell_of(to).bytes == source.bytes;
  tracer().assign(cell_of(replaces ? to : bytes),
                  tracer().value(source, "aten::copy_ to another device"));
  if (!replaces) to.copy_(tensor_on(bytes.storage(), Meta::of(from), from.storage_offset()));
}

// `x[i] += y` ends by copying a view onto its equal. Views that are equal by chance, or in one call
// of a captured graph, must give the graph that they do otherwise.
bool copies_onto_itself(const at::Tensor& to, const at::Tensor& from) {
  return to.is_same(from) ||
         (was_just_written(from) && trace::Capture::current() == nullptr && to.is_alias_of(from) &&
          to.storage_offset() == from.storage_offset() && Meta::of(to) == Meta::of(from));
}

void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& to = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor& from = torch::jit::peek(*stack, 1, 3).toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (on_device(to) && on_device(from) && to.get_device() != from.get_device()) {
    copy_between_devices(to, from);
  } else if (on_device(to) && on_device(from)) {
    if (!copies_onto_itself(to, from)) return record(op, stack);
  } else if (on_device(to)) {
    copy_to_device(to, from);
  } else {
    copy_to_host(to, from);
  }
  torch::jit::drop(*stack, 2);
}

at::Scalar item(const at::Tensor& self) {
  static runtime::Counter& reads = runtime::counter("aten::_local_scalar_dense");
  ++reads;
  return at::native::_local_scalar_dense_cpu(
      download(self, "aten::_local_scalar_dense (as in .item() or if)"));
}

}  // namespace

at::Tensor upload(at::Tensor host) {
  const Meta meta = dense_meta(host);
  at::Tensor tensor = empty_on_device(meta);
  const HostScope scope;
  tracer().assign(cell_of(tensor), to_buffer(std::move(host), meta));
  return tensor;
}

void register_transfers() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  library->impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace tarry::aten
