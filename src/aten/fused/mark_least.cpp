#include "aten/fused/mark_least.h"

#include <torch/library.h>

namespace tarry::aten {
namespace {

using at::Tensor;

Tensor mark_least(const Tensor& keys, const Tensor& weights, const Tensor& limits) {
  TORCH_CHECK(describes_mark_least(keys, weights, limits),
              "The operands of mark_least do not match each other");
  const Tensor order = keys.argsort(true, 1, false);
  const Tensor marks = weights.gather(1, order).cumsum(1, at::kDouble).le(limits);
  marks.select(1, -1).fill_(false);
  return marks.scatter(1, order, marks).contiguous();
}

}  // namespace

bool describes_mark_least(const Tensor& keys, const Tensor& weights, const Tensor& limits) {
  const auto is_floats = [](const Tensor& x, at::IntArrayRef sizes) {
    return x.scalar_type() == at::kFloat && x.sizes() == sizes;
  };
  return keys.dim() == 2 && keys.size(1) > 0 && is_floats(keys, weights.sizes()) &&
         is_floats(weights, keys.sizes()) && is_floats(limits, {keys.size(0), 1});
}

void define_mark_least() {
  static auto* const ours =
      new torch::Library(torch::Library::FRAGMENT, "tarry", std::nullopt, __FILE__, __LINE__);
  ours->def("mark_least(Tensor keys, Tensor weights, Tensor limits) -> Tensor");
  ours->impl("mark_least", c10::DispatchKey::CPU, &mark_least);
}

}  // namespace tarry::aten
