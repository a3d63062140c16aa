// Winograd's method F(2 x 2, 3 x 3) for float32 convolutions with a 3 x 3 filter and a stride of 1,
// after Lavin and Gray (CVPR 2016). It takes 16 multiplications for each 2 x 2 outputs, not 36.
//
// A patch is 2 x 2 outputs, or the 4 x 4 inputs that they read. Patches and 3 x 3 filters are each
// transformed to 16 numbers, and in that basis the convolution is 16 independent matmuls
// over the channels. The matrices of one such matmul are a plane.
//
// The method relies on terms that cancel, and they do so only up to rounding. That shows in three
// cases, where the direct method is exact:
//   an infinite input gives NaN, also in outputs that would be finite;
//   a tap of zero, as in a causal mask, lets the rounding error of the input that it hides through;
//   a weight's gradient that should be zero gets the rounding error of its neighbours.
// Each is detected as the transforms run.
#pragma once

#include "cpu/ops/conv/padding.h"
#include "cpu/ops/conv/winograd_transforms.h"
#include "cpu/ops/gemm/plan.h"
#include "ir/library.h"

namespace tarry::cpu {

class Winograd {
 public:
  using In = Array<const float>;
  using Out = Array<float>;

  // Whether it applies, and is quicker than the direct method.
  static bool suits(const ir::WindowAttrs& w, const ArrayType& weights, const ir::Dims& input);

  // Each returns false if the caller must compute `result` directly instead. `bias` may be null.
  bool forward(const In& input, const In& weights, const float* bias, const Out& result) const;
  bool input_gradient(const In& gradient, const In& weights, const float* bias,
                      const Out& result) const;
  bool weight_gradient(const In& input, const In& gradient, const Out& result) const;

  ir::Dims padding;
  std::shared_ptr<const gemm::Plan> plan;
  std::shared_ptr<const WinogradTransforms> transforms;
  const Threads* threads;
};

}  // namespace tarry::cpu
