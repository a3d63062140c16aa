// The part of a micro-kernel's code that walks through panels, prefetches, and decodes elements.
#pragma once

#include "cpu/ops/gemm/tiles/emitters.h"

namespace tarry::cpu::gemm {

class PanelReader {
 public:
  PanelReader(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape);

  // `body` gets where the panel's part of C starts.
  void for_panels(const std::function<void(const Reg& c)>& body);
  void for_groups(const std::function<void(const Reg& group)>& body);
  // Covers one group. `body` gets the K of the step that it is to emit.
  void for_steps(const std::function<void(int count)>& body);
  // Covers one group without prefetching, and then goes back to the group's start.
  void preview_steps(const std::function<void()>& body);

  // Within a group: vector `v` of its scales, or of its zero points, which must not be null.
  Reg scales(int v) { return parameters(offsetof(TileCall, scales), v); }
  Reg zeros(int v) { return parameters(offsetof(TileCall, zeros), v); }
  Reg byte_zeros(int v);  // widened to 32 bits
  Reg has(size_t member) { return e_.is_set(e_.reread(member, "ptr")); }
  // Within a group: emits `body`, which may call `floats`, for each way in which that may decode.
  void with_decoding(const std::function<void()>& body);

  // Within a step: the address of vector `v` in row `row` of lanes, and that vector. If the kernel
  // takes two rows at once, the lanes of a row are twice as many vectors.
  Reg address(int row, int v);
  Reg lanes(int row, int v) { return e_.load(address(row, v), "i32", e_.lanes); }
  // Vector `v` in row `row` of lanes, as if B were packed as I8.
  Reg bytes(int row, int v);
  // Element `k` of the step, dequantised.
  Reg floats(int k, int v);

 private:
  // An element is (integer - zero) * scale + addend. Without a `zero` it is only scaled.
  struct Decoding {
    Reg zero, scale, addend;
  };

  void load_decoding();
  // One byte of each lane, as its top byte, with zeros below.
  Reg at_top(const Reg& x, int byte);
  Reg parameters(size_t member, int v);
  // Covers `k` elements, which are at least one step and a whole number of steps.
  void walk(int step, const Reg& k, const std::function<void()>& body);
  void prefetch();
  void prefetch_own_panels(int step);
  // Where the tile's vector `v` lies, given the row of its first panel, which has this many bytes.
  Reg vector_in(const Reg& row, int v, int64_t bytes);

  RoutineEmitter& e_;
  const KernelDescriptor& kernel_;
  TileShape shape_;
  int64_t width_bytes_;  // of a row of accumulators or parameters
  int64_t lane_row_bytes_;
  Reg row_bytes_;
  Writer::Variable cursor_;
  Writer::Variable prefetched_;
  std::vector<Reg> rows_;  // of the current step, as far as they have been read
  Reg panel_start_;        // in bytes from the first panel
  Reg group_;
  std::vector<Decoding> decodings_;  // by vector
};

}  // namespace tarry::cpu::gemm
