#pragma once

#include <array>

#include "aten/record/lowering.h"

namespace tarry::aten {

// One for each file of this folder and those within it.
void add_activations(Rules& rules);
void add_advanced_indexing(Rules& rules);
void add_arithmetic(Rules& rules);
void add_attention(Rules& rules);
void add_comparisons(Rules& rules);
void add_convolutions(Rules& rules);
void add_decompositions(Rules& rules);
void add_factories(Rules& rules);
void add_indexing(Rules& rules);
void add_losses(Rules& rules);
void add_matmuls(Rules& rules);
void add_norms(Rules& rules);
void add_optimizers(Rules& rules);
void add_pooling(Rules& rules);
void add_recurrent(Rules& rules);
void add_reductions(Rules& rules);
void add_resampling(Rules& rules);
void add_scatters(Rules& rules);
void add_sorting(Rules& rules);
void add_transforms(Rules& rules);

inline void register_lowerings() {
  install_rules(std::array{add_activations,  add_arithmetic, add_attention,  add_comparisons,
                           add_convolutions, add_factories,  add_indexing,   add_advanced_indexing,
                           add_losses,       add_matmuls,    add_norms,      add_optimizers,
                           add_pooling,      add_recurrent,  add_reductions, add_resampling,
                           add_scatters,     add_sorting,    add_transforms, add_decompositions});
}

}  // namespace tarry::aten
