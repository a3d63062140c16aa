// Emits the micro-kernels whose accumulators are in vector registers. This class has the loops, the
// zero points and the results. A subclass for each architecture has the multiplications.
#pragma once

#include "cpu/ops/gemm/tiles/panel_reader.h"
#include "cpu/ops/gemm/tiles/row_reader.h"

namespace tarry::cpu::gemm {

class VectorTile {
 public:
  VectorTile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);
  virtual ~VectorTile() = default;

  void emit();

 protected:
  // Adds the products of the next `k` elements to the accumulators, and moves A past them.
  virtual void multiply(int k) = 0;
  // Adds the sums of B's next `k` integers to the first row of accumulators.
  virtual void sum_columns(int k) = 0;
  // Comes before and after a series of those calls on the first `rows` rows, for instructions whose
  // accumulators are not laid out as rows. It is its own inverse.
  virtual void swap_layout(int /*rows*/) {}

  bool is(Instruction instruction) const { return kernel_.instruction == instruction; }
  Reg zero(std::string_view element) const { return {"zeroinitializer", element, e_.lanes}; }
  const Writer::Variable& sum(int r, int v, int chain = 0) const {
    return accumulators_[(chain * rows_ + r) * vectors_ + v];
  }

  RoutineEmitter& e_;
  const KernelDescriptor& kernel_;
  const TileShape& shape_;
  int rows_;
  int vectors_;
  int chains_;  // independent accumulators for each element of the tile
  std::string_view element_;
  RowReader a_;
  PanelReader b_;

 private:
  // Gets an accumulator's row and vector, its place in C, and the mask of its lanes that are in C.
  using Visit = std::function<void(int r, int v, const Reg& at, const Reg& mask)>;

  Reg accumulates() { return e_.reread(offsetof(TileCall, accumulates), "i64"); }
  void for_accumulators(const Visit& visit, bool masks = true);
  void sum_in_registers();
  void sum_scaled_groups();
  void write_column_sums();
  Reg column_sums_at(int v);
  void start_from_zero_points(const Reg& group);
  void steps();

  Writer::Variable column_sums_;  // of the current group
  std::vector<Writer::Variable> accumulators_;
  Reg c_;  // the current panel's part
};

void emit_x86_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);
void emit_neon_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);

}  // namespace tarry::cpu::gemm
