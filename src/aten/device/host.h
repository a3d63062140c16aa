// Running ATen's CPU kernels on our buffers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "aten/device/storage.h"

namespace tarry::aten {

// While one lives, ops on this thread go straight to their kernels, past autograd, autocast and
// whichever modes the code that forced a flush had on, and large temporaries come from our pool.
class HostScope {
 public:
  HostScope();
  HostScope(const HostScope&) = delete;
  HostScope& operator=(const HostScope&) = delete;
  ~HostScope();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::NoGradGuard no_grad_;
};

// A dense copy or view of `x` in that format. ATen also reads the strides of extents of 1, which
// `contiguous` leaves as they are, and some kernels go wrong if those are not the usual ones.
at::Tensor with_usual_strides(const at::Tensor& x, at::MemoryFormat format);

// A CPU tensor on memory that the caller keeps alive.
at::Tensor borrow(std::byte* data, const Meta& meta);
// A CPU storage that keeps the buffer alive. Resizing it moves it elsewhere.
c10::Storage share(runtime::BufferRef buffer);

// A buffer that holds `tensor` laid out as `meta`. It is the tensor's own memory if that fits and
// nothing else can reach it.
runtime::BufferRef to_buffer(at::Tensor tensor, const Meta& meta);

// The layout of a new tensor like this one: its own, if that is dense.
Meta dense_meta(const at::Tensor& tensor);

}  // namespace tarry::aten
