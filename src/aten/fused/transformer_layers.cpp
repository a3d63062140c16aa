#include "aten/fused/transformer_layers.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

// The arguments that the two ops share.
class MultiHead {
 public:
  // `layer` is the width, the number of heads, and two weights that each have a bias.
  MultiHead(const at::Tensor& x, std::span<const c10::IValue> layer, const c10::IValue& mask,
            const c10::IValue& mask_type)
      : width_(layer[0].toInt()), heads_(layer[1].toInt()), weights_(layer.subspan(2)) {
    is_usual = x.dim() == 3 && x.numel() > 0 && x.size(2) == width_ && heads_ > 0 &&
               width_ % heads_ == 0 && weight(0).sizes().equals({3 * width_, width_}) &&
               weight(1).sizes().equals({3 * width_});
    if (!is_usual || mask.isNone()) return;
    const at::Tensor& given = mask.toTensor();
    const int64_t batch = x.size(0);
    const int64_t length = x.size(1);
    const auto is = [&](int64_t type, at::IntArrayRef sizes) {
      return mask_type.isInt() && mask_type.toInt() == type && given.sizes() == sizes;
    };
    if (is(1, {batch, length})) hidden_ = given.view({batch, 1, 1, length});
    if (is(0, {length, length}) || is(2, {batch, heads_, length, length})) hidden_ = given;
    is_usual = hidden_.defined();
    for (int64_t d = 0; is_usual && d + 1 < hidden_.dim(); ++d) {
      if (hidden_.stride(d) == 0) hidden_ = hidden_.narrow(d, 0, 1);
    }
    // Any number but 0 hides its key, however small.
    if (is_usual) hidden_ = hidden_.to(at::kBool);
  }

  // A query that sees no key gets NaN. If `probabilities` is not null, it gets them.
  at::Tensor attend(const std::array<at::Tensor, 3>& inputs,
                    at::Tensor* probabilities = nullptr) const {
    std::array<at::Tensor, 3> projected;
    for (int64_t i = 0; i < 3; ++i) {
      const at::Tensor y = at::linear(inputs[i], weight(0).narrow(0, i * width_, width_),
                                      weight(1).narrow(0, i * width_, width_));
      projected[i] = y.unflatten(2, {heads_, -1}).transpose(1, 2);
    }
    const auto& [q, k, v] = projected;
    at::Tensor y;
    if (probabilities != nullptr) {
      at::Tensor scores = q.mul(1 / std::sqrt(static_cast<double>(q.size(3)))).matmul(k.mT());
      if (hidden_.defined())
        scores = scores.masked_fill(hidden_, -std::numeric_limits<double>::infinity());
      *probabilities = scores.softmax(-1);
      y = probabilities->matmul(v);
    } else if (hidden_.defined()) {
      y = at::scaled_dot_product_attention(q, k, v, hidden_.logical_not());
      y.masked_fill_(hidden_.all(-1, true), std::numeric_limits<double>::quiet_NaN());
    } else {
      y = at::scaled_dot_product_attention(q, k, v);
    }
    return at::linear(y.transpose(1, 2).flatten(2), weight(2), weight(3));
  }

  bool is_usual;  // otherwise the CPU's kernel is left to refuse the call

 private:
  const at::Tensor& weight(size_t i) const { return weights_[i].toTensor(); }

  int64_t width_;
  int64_t heads_;
  std::span<const c10::IValue> weights_;
  at::Tensor hidden_;
};

void multi_head_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  enum : uint8_t { kLayer = 3, kMask = 9, kNeedsWeights, kAveragesWeights, kMaskType, kCount };
  const std::span<const c10::IValue> given = std::span(*stack).last(kCount);
  const std::array inputs{given[0].toTensor(), given[1].toTensor(), given[2].toTensor()};
  const SiteScope one_line;
  const MultiHead layer(inputs[0], given.subspan(kLayer), given[kMask], given[kMaskType]);
  if (!layer.is_usual || inputs[1].sizes() != inputs[0].sizes() ||
      inputs[2].sizes() != inputs[0].sizes())
    return record(op, stack);
  at::Tensor probabilities;
  at::Tensor y = layer.attend(inputs, given[kNeedsWeights].toBool() ? &probabilities : nullptr);
  if (probabilities.defined() && given[kAveragesWeights].toBool())
    probabilities = probabilities.mean(1);
  torch::jit::drop(*stack, kCount);
  torch::jit::push(*stack, std::move(y), std::move(probabilities));
}

void encoder_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // A norm or a linear layer is a weight and then a bias.
  enum : uint8_t {
    kUsesGelu = 7,
    kNormsFirst,
    kEpsilon,
    kNorm1,
    kNorm2 = 12,
    kUp = 14,
    kDown = 16,
    kMask = 18,
    kMaskType,
    kCount
  };
  const std::span<const c10::IValue> given = std::span(*stack).last(kCount);
  at::Tensor x = given[0].toTensor();
  const SiteScope one_line;
  const MultiHead layer(x, given.subspan(1), given[kMask], given[kMaskType]);
  if (!layer.is_usual) return record(op, stack);
  const auto linear = [&](size_t i, const at::Tensor& y) {
    return at::linear(y, given[i].toTensor(), given[i + 1].toTensor());
  };
  const auto add_block = [&](size_t i, const auto& block) {
    const auto norm = [&](const at::Tensor& y) {
      return at::layer_norm(y, y.size(2), given[i].toTensor(), given[i + 1].toTensor(),
                            given[kEpsilon].toDouble());
    };
    x = given[kNormsFirst].toBool() ? block(norm(x)).add_(x) : norm(block(x).add_(x));
  };
  add_block(kNorm1, [&](const at::Tensor& y) { return layer.attend({y, y, y}); });
  add_block(kNorm2, [&](const at::Tensor& y) {
    const at::Tensor wide = linear(kUp, y);
    return linear(kDown, given[kUsesGelu].toBool() ? at::gelu(wide) : wide.relu());
  });
  torch::jit::drop(*stack, kCount);
  stack->emplace_back(std::move(x));
}

}  // namespace

void register_transformer_layers() {
  using torch::CppFunction;
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl("_native_multi_head_attention",
                CppFunction::makeFromBoxedFunction<&multi_head_attention>());
  library->impl("_transformer_encoder_layer_fwd",
                CppFunction::makeFromBoxedFunction<&encoder_layer>());
}

}  // namespace tarry::aten
