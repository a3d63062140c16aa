// The part of a micro-kernel's code that walks along K through a tile's rows of A.
#pragma once

#include "cpu/ops/gemm/tiles/emitters.h"

namespace tarry::cpu::gemm {

// A tile of any shape may have fewer rows than its code. The spare rows then repeat the last real
// one, and store the same results to the same place.
Reg row_number(RoutineEmitter& e, const TileShape& shape, int r);

class RowReader {
 public:
  RowReader(RoutineEmitter& e, const TileShape& shape);

  void rewind();
  // Where lane `lane` of the current step lies in each row. A step takes its lanes in order.
  std::vector<Reg> addresses(int lane);
  void finish_step(int lanes);
  void prefetch_next_tile();

 private:
  Reg indexed(int lane);
  void move(const Reg& bytes);

  RoutineEmitter& e_;
  Addressing addressing_;
  // In bytes from the start of a row, or if A is indexed, the address of an offset in its table.
  Writer::Variable position_;
  std::vector<Reg> rows_;
};

}  // namespace tarry::cpu::gemm
