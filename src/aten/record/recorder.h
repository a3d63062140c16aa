#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include "trace/tape/frontend.h"

namespace tarry::aten {

// The one boxed kernel behind every op: puts the call on the tape and returns pending tensors.
void record(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// Whether no transform, subclass or mode would see the ops on it.
bool is_bare(const at::Tensor& tensor);

// Whether this is the tensor that the thread last updated in place.
bool was_just_written(const at::Tensor& tensor);

// While one lives, the ops that this thread records share a source line, which is found once.
class SiteScope {
 public:
  SiteScope();
  SiteScope(const SiteScope&) = delete;
  SiteScope& operator=(const SiteScope&) = delete;
  ~SiteScope();
};

void register_transfers();
void register_random();
void register_composites();
void register_sparse();
// Goes last, since it takes the ops that have no kernel of ours yet.
void register_recorder();

// The user's line that an op is recorded for.
trace::Site current_site();

}  // namespace tarry::aten
