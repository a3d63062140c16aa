#include "aten/install.h"

#include "aten/fused/foreach.h"
#include "aten/fused/packed_sequences.h"
#include "aten/fused/recurrent.h"
#include "aten/fused/recurrent_steps.h"
#include "aten/lowerings/families.h"
#include "aten/record/recorder.h"

namespace tarry::aten {

void install(const Setup& setup) {
  create_device(setup);
  register_hooks();
  register_storage();
  register_transfers();
  register_random();
  register_composites();
  register_packed_sequences();
  recurrent::define_ops();
  // XLA compiles PyTorch's composites twice as quickly.
  if (setup.backend == nullptr) register_recurrent();
  register_autocast();
  register_foreach();
  register_lowerings();
  register_recorder();
}

}  // namespace tarry::aten
