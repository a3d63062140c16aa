// `copy_` is an op on the tape within one device, and otherwise a transfer.
#include <torch/library.h>

#include "aten/device/device.h"
#include "aten/device/storage.h"
#include "aten/device/transfer.h"
#include "aten/record/recorder.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

// `x[i] += y` ends by copying a view onto its equal. Views that are equal by chance, or in one call
// of a captured graph, must give the graph that they do otherwise.
bool copies_onto_itself(const at::Tensor& to, const at::Tensor& from) {
  return to.is_same(from) ||
         (was_just_written(from) && trace::DryRun::current() == nullptr && to.is_alias_of(from) &&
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

}  // namespace

void register_transfers() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  library->impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace tarry::aten
