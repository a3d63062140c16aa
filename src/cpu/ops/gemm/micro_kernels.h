// The innermost loops. Each takes a few rows of `a` across some panels of `b`, a tile at a time,
// and keeps the tile's sums in registers.
#pragma once

#include <array>

#include "cpu/codegen/routine_emitter.h"
#include "cpu/ops/gemm/panel_format.h"

namespace tarry::cpu::gemm {

// What multiplies, and so in which form `a` must be. Sums are float32, or int32 for bytes.
enum class Multiplier : uint8_t {
  Floats,       // any `b`, decoded to float32 in registers
  BFloat16s,    // vdpbf16ps
  Bytes,        // vpdpbusd, with an unsigned `a`
  Nibbles,      // pmaddubsw, whose 16-bit sums a `b` of four bits cannot saturate
  Shorts,       // pmaddwd or its like; each four bytes of `a` are widened in the order 0, 2, 1, 3
  AmxBFloat16,  // tdpbf16ps
  AmxBytes,     // tdpbusd
};

inline bool is_amx(Multiplier multiplier) { return multiplier >= Multiplier::AmxBFloat16; }

struct TileKind {
  Multiplier multiplier = Multiplier::Floats;
  Packing packing = Packing::F32;
  uint8_t vectors = 0;  // in a panel's width
  // Whether integer sums are scaled at the end of each group, and so leave as floats.
  bool scales_groups = false;

  // The depth of one iteration.
  int64_t step() const;
  int64_t a_element_bytes() const;
  int64_t most_rows() const;
};

// Strides are in bytes. The three parts of `b` are given in the first panel, at the first depth.
struct TileCall {
  const std::byte* a = nullptr;
  int64_t a_row = 0;
  const std::byte* elements = nullptr;
  const std::byte* scales = nullptr;  // these two may be null
  const std::byte* zeros = nullptr;
  int64_t zeros_are_added = 0;  // after scaling, instead of subtracted before it
  int64_t offset = 0;
  int64_t panel_bytes = 0;
  int64_t panels = 1;
  int64_t groups = 1;
  int64_t steps = 0;  // in each group
  std::byte* sums = nullptr;
  int64_t sums_row = 0;
  int64_t accumulates = 0;
  // The next six are for `scales_groups`. Each row's sum of `a` in each group, with its zero point
  // taken off. Without `zeros`, times -`offset`.
  const int32_t* group_sums = nullptr;
  int64_t group_sums_row = 0;
  const int32_t* row_zeros = nullptr;
  // A row of sums of `b` for each panel and group, in that order. Kept with the weights they would
  // add up to a fifth to the bytes that a product streams, so the first tile writes them here.
  std::byte* column_sums = nullptr;
  int64_t writes_column_sums = 0;
  int64_t padding_sum = 0;  // of the elements that pad a group of `b`
  // Each step brings this much into L2, for later tiles.
  const std::byte* prefetch = nullptr;
  int64_t prefetch_bytes = 0;
};

class MicroKernels : public RoutineKernels {
 public:
  using Function = void (*)(const TileCall*);

  explicit MicroKernels(TileKind kind) : kind(kind) {}
  void emit(RoutineEmitter& e);

  // How many rows `run` reads and writes when it is given this many.
  int64_t rows_run(int64_t rows) const { return heights_[variant_for(rows)]; }
  void run(int64_t rows, const TileCall& call) const { variants_[variant_for(rows)](&call); }

  const TileKind kind;

 private:
  friend class TileScope;

  size_t variant_for(int64_t rows) const {
    size_t i = 0;
    while (heights_[i] < rows) ++i;
    return i;
  }

  std::array<int, 4> heights_{};
  std::array<Function, 4> variants_{};
  Function configure_ = nullptr;
  Function release_ = nullptr;
};

// A thread needs one while it runs these kernels, since AMX's registers must be given their shapes.
class TileScope {
 public:
  explicit TileScope(const MicroKernels& kernels) : kernels_(kernels) {
    if (kernels.configure_ != nullptr) kernels.configure_(nullptr);
  }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
  ~TileScope() {
    if (kernels_.release_ != nullptr) kernels_.release_(nullptr);
  }

 private:
  const MicroKernels& kernels_;
};

// Decodes a part of one panel to floats, for when many rows of `a` would each repeat that work.
class Expander : public RoutineKernels {
 public:
  struct Kind {
    Packing from;
    Packing to;  // F32 or BF16
    uint8_t vectors;
  };

  explicit Expander(Kind kind) : kind_(kind) {}
  void emit(RoutineEmitter& e);

  // Takes steps of kVectorStep, and writes to `sums`.
  MicroKernels::Function run = nullptr;

 private:
  Kind kind_;
};

// The step of every multiplier but AMX's. It is one word of the narrowest packing.
inline constexpr int kVectorStep = 8;

}  // namespace tarry::cpu::gemm
