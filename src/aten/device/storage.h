// Device storages, and the tensors on them. Strides and aliasing are PyTorch's own.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/type.h"
#include "trace/tape/lazy_storage.h"
#include "trace/tape/signature.h"

namespace tarry::aten {

std::optional<ir::DType> to_ir(at::ScalarType dtype);
at::ScalarType to_aten(ir::DType dtype);

// All of a tensor's metadata but its offset.
struct Meta {
  at::ScalarType dtype = at::kFloat;
  ir::Dims sizes;
  ir::Dims strides;
  bool conj = false;
  bool neg = false;

  static Meta of(const at::Tensor& tensor);
  trace::TensorType type() const;
  bool operator==(const Meta&) const = default;
};

// Throws if the tensor reaches past the end of its storage.
trace::LazyStorage& lazy_storage(const at::Tensor& tensor);

// The bytes of its storage that the tensor covers.
ir::Strided bytes_of(const at::Tensor& tensor);

// On the current device.
at::Tensor empty_on_device(const Meta& meta);
// A tensor on `storage`, which may be the host's or the device's.
at::Tensor tensor_on(c10::Storage storage, const Meta& meta, int64_t offset);

// Keeps the leading contents, which it copies as `dtype`.
void resize_storage(const c10::Storage& storage, size_t bytes, at::ScalarType dtype);
// Gives a tensor new sizes and strides, and grows its storage to fit.
void restride(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides);

}  // namespace tarry::aten
