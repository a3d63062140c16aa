// The changes of basis of Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray (CVPR 2016). Each takes
// squares x of vectors of channels to M x M', for its own small matrix M.
#pragma once

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class WinogradTransforms : public RoutineKernels {
 public:
  struct Squares {
    const float* data;
    int64_t down;
    int64_t across;
    int64_t next;
  };
  struct Call {
    Squares from;
    Squares to;
    int64_t count;
    int64_t channels;
    // For those that leave Winograd's basis. `check` is a vector, which gets a NaN if any result is
    // not finite.
    const float* bias;
    float* check;
  };
  using Function = void (*)(const Call*);

  void emit(RoutineEmitter& e);

  Function of_image = nullptr;     // from 4 x 4
  Function of_kernel = nullptr;    // from 3 x 3
  Function of_features = nullptr;  // from 2 x 2
  Function to_kernel = nullptr;
  Function to_features = nullptr;
};

}  // namespace tarry::cpu
