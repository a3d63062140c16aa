// The emitters that the kernel table names. Each writes the body of a function of a TileCall.
#pragma once

#include "cpu/ops/gemm/micro_kernels.h"

namespace tarry::cpu::gemm {

// How a function finds the elements of A.
enum class Addressing : uint8_t { Contiguous, Strided, Indexed };

struct TileShape {
  int rows;
  int vectors;
  Addressing a = Addressing::Contiguous;
  bool b_is_strided = false;  // if not, its rows are as long as the tile is wide
  bool scales_groups = false;
  int panels = 1;  // among which the vectors are divided
};

// Into how many independent sums a vector kernel divides each element of a tile.
int chains_for(const KernelDescriptor& kernel, int rows, int vectors_in_panel);
void emit_vector_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);

// An AMX register has this many rows of 64 bytes.
inline constexpr int kAmxRows = 16;

void emit_amx_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);
void emit_amx_configuration(RoutineEmitter& e);
void emit_amx_release(RoutineEmitter& e);

}  // namespace tarry::cpu::gemm
