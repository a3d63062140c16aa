// Micro-kernels for Intel's matrix unit. A tile of 32 x 32 accumulators takes four of its eight
// registers, and A and B take two each.
#include "cpu/ops/gemm/tiles/panel_reader.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

constexpr int kRegisters = 8;
constexpr int kFirstOfA = 4;
constexpr int kFirstOfB = 6;
constexpr int64_t kRowBytes = 64;

Reg tile(int number) { return integer(number, "i8"); }

}  // namespace

void emit_amx_tile(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape) {
  const int down = shape.rows / kAmxRows;
  const int across = shape.vectors;
  const std::string multiply =
      kernel.instruction == Instruction::Tdpbusd ? "llvm.x86.tdpbusd" : "llvm.x86.tdpbf16ps";
  const Reg a_row = e.number(offsetof(TileCall, a_row));
  const Reg c_row = e.number(offsetof(TileCall, c_row));
  const Reg accumulates = e.number(offsetof(TileCall, accumulates));
  PanelReader b(e, kernel, shape);
  const auto below = [&](const Reg& start, int i, const Reg& stride) {
    return e.past(start, e.op("mul", stride, integer(int64_t{i} * kAmxRows)));
  };
  b.for_panels([&](const Reg& c) {
    const auto for_accumulators = [&](const std::function<void(const Reg&, const Reg&)>& body) {
      for (int t = 0; t < down * across; ++t)
        body(tile(t), e.past(below(c, t / across, c_row), t % across * kRowBytes));
    };
    e.when(e.compare("icmp eq", accumulates, integer(0)), [&] {
      for_accumulators([&](const Reg& t, const Reg&) { e.call("llvm.x86.tilezero", {}, {t}); });
    });
    e.when(e.compare("icmp ne", accumulates, integer(0)), [&] {
      for_accumulators([&](const Reg& t, const Reg& place) {
        e.call("llvm.x86.tileloadd64", {}, {t, place, c_row});
      });
    });
    const Writer::Variable a = e.variable(e.pointer(offsetof(TileCall, a)));
    b.for_steps([&](int) {
      for (int i = 0; i < down; ++i) {
        e.call("llvm.x86.tileloadd64", {}, {tile(kFirstOfA + i), below(e.get(a), i, a_row), a_row});
        for (int j = 0; j < across; ++j) {
          // With this hint, B streams through L1 without evicting A.
          if (i == 0) {
            e.call("llvm.x86.tileloaddt164", {},
                   {tile(kFirstOfB + j), b.address(0, j), integer(across * kRowBytes)});
          }
          e.call(multiply, {}, {tile(i * across + j), tile(kFirstOfA + i), tile(kFirstOfB + j)});
        }
      }
      e.set(a, e.past(e.get(a), kRowBytes));
    });
    for_accumulators([&](const Reg& t, const Reg& place) {
      e.call("llvm.x86.tilestored64", {}, {t, place, c_row});
    });
  });
}

// The layout is that of `ldtilecfg` in Intel's manual.
void emit_amx_configuration(RoutineEmitter& e) {
  constexpr int kPalette = 0;
  constexpr int kWidths = 16;
  constexpr int kHeights = 48;
  std::array<int64_t, kCacheLineBytes> bytes{};
  bytes[kPalette] = 1;
  for (int t = 0; t < kRegisters; ++t) {
    bytes.at(kWidths + 2 * t) = kRowBytes;
    bytes.at(kHeights + t) = kAmxRows;
  }
  const Reg table{concat("<i8 ", join(bytes, ", i8 "), '>'), "i8", kCacheLineBytes};
  e.call("llvm.x86.ldtilecfg", {}, {e.variable(table).slot});
}

void emit_amx_release(RoutineEmitter& e) { e.call("llvm.x86.tilerelease", {}, {}); }

}  // namespace tarry::cpu::gemm
