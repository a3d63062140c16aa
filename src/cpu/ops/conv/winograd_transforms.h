// The generated changes of basis of Winograd's method: see winograd.h. Each takes a patch x to
// M x M', for a small matrix M of its own. An element of a patch is a vector of channels.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class WinogradTransforms : public RoutineKernels {
 public:
  static constexpr bool kServesPacking = true;

  // A sequence of patches, whose channels are adjacent. Strides are in elements.
  struct Patches {
    const float* data;
    int64_t down;    // to a patch's next row
    int64_t across;  // to its next column
    int64_t next;    // to the next patch
  };
  struct TransformCall {
    Patches from;
    Patches to;
    int64_t count;     // of patches
    int64_t channels;  // rounded up to whole vectors
    const float* bias;
    float* findings;  // one vector, to which some transforms add what they have noticed
  };
  using Function = void (*)(const TransformCall*);

  void emit(RoutineEmitter& e);

  // Into the basis, from patches of 4 x 4 and of 2 x 2.
  Function from_input = nullptr;
  Function from_gradient = nullptr;
  // From 3 x 3. Its findings count the taps of zero in filters that are not all zeros.
  Function from_weights = nullptr;

  // Out of the basis. The findings of both get a NaN if any result is not finite.
  Function to_output = nullptr;  // adds `bias`
  // A result so small that it may be nothing but rounding error becomes NaN.
  Function to_weights = nullptr;
};

}  // namespace tarry::cpu
