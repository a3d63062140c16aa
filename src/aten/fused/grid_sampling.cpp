#include "aten/fused/grid_sampling.h"

#include <ATen/ops/_unsafe_view.h>
#include <torch/library.h>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

// Channels are often a power of two apart, and this many still fit one set of a cache.
constexpr int64_t kChannels = 8;
// A smaller image fits the cache whole.
constexpr int64_t kMinImageBytes = 1 << 19;

void record_by_channels(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor x = arguments[0].toTensor();
  const at::Tensor grid = arguments[1].toTensor();
  const bool splits = x.dim() == 4 && grid.dim() == 4 && x.device() == grid.device() &&
                      x.size(0) == grid.size(0) && grid.size(3) == 2 && x.is_contiguous() &&
                      x.numel() > 0 && x.size(1) > kChannels && x.size(1) % kChannels == 0 &&
                      x.numel() / x.size(0) * x.element_size() >= kMinImageBytes;
  if (!splits || !tracer().runner().device_backend().is_on_host()) return record(op, stack);
  const SiteScope one_line;
  const int64_t parts = x.size(1) / kChannels;
  arguments[0] = x.view({-1, kChannels, x.size(2), x.size(3)});
  arguments[1] = grid.unsqueeze(1).expand({-1, parts, -1, -1, -1}).flatten(0, 1);
  record(op, stack);
  stack->back() = at::_unsafe_view(stack->back().toTensor(),
                                   {x.size(0), x.size(1), grid.size(1), grid.size(2)});
}

}  // namespace

void register_grid_sampling() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("grid_sampler_2d",
                torch::CppFunction::makeFromBoxedFunction<&record_by_channels>());
}

}  // namespace tarry::aten
