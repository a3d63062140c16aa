// The part of a micro-kernel's code that walks through panels, prefetches, and decodes elements.
#pragma once

#include "cpu/ops/gemm/micro_kernels.h"

namespace tarry::cpu::gemm {

class PanelReader {
 public:
  PanelReader(RoutineEmitter& e, Packing packing, int vectors);

  // `body` gets where the panel's sums start.
  void for_panels(const std::function<void(const Reg& sums)>& body);
  void for_groups(const std::function<void(const Reg& group)>& body);
  // Covers one group. `depth` is that of a step.
  void for_steps(int64_t depth, const std::function<void()>& body);
  // Likewise without prefetching, and then goes back to the group's start.
  void preview_steps(int64_t depth, const std::function<void()>& body);

  // Within a group: vector `v` of its scales, or of its zero points. Those must not be null.
  Reg scales(int v) { return parameters(offsetof(TileCall, scales), v); }
  Reg zeros(int v) { return parameters(offsetof(TileCall, zeros), v); }
  Reg has(size_t member) { return e_.is_set(e_.reread(member, "ptr")); }
  // Must come before `floats`, in each group.
  void load_decoding();

  // Within a step: the address of vector `v` in its row `row`, and that vector.
  Reg address(int row, int v);
  Reg words(int row, int v) { return e_.load(address(row, v), "i32", e_.lanes); }
  // Elements 4 * `half` to 4 * `half` + 3 of the step, as the bytes of each lane.
  Reg bytes(int half, int v);
  // Element `k` of the step, dequantised.
  Reg floats(int k, int v);

  Reg past(const Reg& base, const Reg& bytes) { return e_.advance(base, "i8", bytes); }
  Reg past(const Reg& base, int64_t bytes) { return past(base, integer(bytes)); }

 private:
  // An element is (integer - zero) * scale + addend.
  struct Decoding {
    Reg zero, scale, addend;
  };

  Reg parameters(size_t member, int v);
  void walk_group(int64_t depth, const std::function<void()>& body);
  void prefetch();

  RoutineEmitter& e_;
  Packing packing_;
  int vectors_;
  int64_t row_bytes_;
  Writer::Variable cursor_;
  Writer::Variable prefetched_;
  Reg panel_start_;  // in bytes from the first panel
  Reg group_;
  std::vector<Decoding> decodings_;  // by vector
};

// The bodies of the AMX kernels.
void emit_amx_tiles(RoutineEmitter& e, const TileKind& kind, int rows);
void emit_amx_configuration(RoutineEmitter& e);
void emit_amx_release(RoutineEmitter& e);

// An AMX register has this many rows of 64 bytes.
inline constexpr int kAmxRows = 16;

}  // namespace tarry::cpu::gemm
