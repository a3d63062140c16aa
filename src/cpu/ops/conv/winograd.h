// 3 x 3 convolutions of floats with a stride of 1, in 16 products for each 2 x 2 results, not 36.
#pragma once

#include "cpu/ops/conv/padding.h"
#include "cpu/ops/conv/winograd_transforms.h"
#include "cpu/ops/matmul/panels.h"
#include "ir/library.h"

namespace tarry::cpu {

// Each method gives false if a result is not finite. That may then be NaN where a direct sum would
// be infinite, so the caller must start again.
class Winograd {
 public:
  using In = Array<const float>;
  using Out = Array<float>;

  // Whether it applies, and is quicker than the direct way.
  static bool suits(const ir::WindowAttrs& w, const ArrayType& kernel, const ir::Dims& image);

  bool features(const In& image, const In& kernel, const float* bias, const Out& out) const;
  bool image(const In& features, const In& kernel, const float* bias, const Out& out) const;
  bool kernel(const In& image, const In& features, const Out& out) const;

  ir::Dims padding;
  BlockKernels<> blocks;
  std::shared_ptr<const WinogradTransforms> transforms;
  const Threads* threads;
};

}  // namespace tarry::cpu
